-- :rows rows with negative keys, which leaves the positive ones to steady.sql
insert into orders select -id, customer_id, status, amount, note, attrs, created_at, paid
 from generate_series(1,:rows) g, mk(g,0);
vacuum (freeze, analyze) orders;
-- one-row updates all over the table, at a steady rate
create procedure updates(total int, rate int, keys int) language plpgsql as $$
declare start timestamptz = clock_timestamp(); begin for k in 1..total loop
 perform pg_sleep_until(start + k * interval '1 s' / rate);
 update orders set amount = amount + 1 where id = -1 - k::bigint * 7919 % keys; commit; end loop; end $$;

-- :rows one-row transactions, :rate a second
create procedure steady(total int, rate int) language plpgsql as $$
declare start timestamptz = clock_timestamp(); begin for k in 1..total loop
 perform pg_sleep_until(start + k * interval '1 s' / rate);
 insert into orders select * from mk(k,0); commit; end loop; end $$;
call steady(:rows, :rate);
insert into done values(1);

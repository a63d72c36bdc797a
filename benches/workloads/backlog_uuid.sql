-- 1M inserts with random UUID keys, in 1,000-row transactions
create table keyed(key uuid primary key, like orders);
create publication p for table keyed, done;
select pg_create_logical_replication_slot('uuid','pgoutput');
do $$ begin for t in 0..999 loop
 insert into keyed select gen_random_uuid(), m.* from generate_series(t*1000+1,t*1000+1000) g, mk(g,0) m; commit; end loop; end $$;
insert into done values(1);

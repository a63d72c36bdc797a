-- 5,000 inserts with a value of 100 kB that hardly compresses, in 10-row transactions
create table documents(id bigint primary key, body text);
create publication p for table documents, done;
select pg_create_logical_replication_slot('large','pgoutput');
do $$ begin for t in 0..499 loop
 insert into documents select g, (select string_agg(md5(g||'.'||part),'') from generate_series(1,3125) part)
  from generate_series(t*10+1,t*10+10) g; commit; end loop; end $$;
insert into done values(1);

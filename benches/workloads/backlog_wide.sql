-- 100k inserts of 100 columns, in 1,000-row transactions
select format('create table wide(id bigint primary key, %s)', string_agg(format('c%s %s', c,
  (array['int default (random()*1e6)','text default left(md5(random()::text),12)','numeric(12,2) default random()*1e5',
   'timestamptz default clock_timestamp()','boolean default random()<0.5'])[1+c%5]), ', ' order by c))
 from generate_series(1,99) c \gexec
create publication p for table wide, done;
select pg_create_logical_replication_slot('wide','pgoutput');
do $$ begin for t in 0..99 loop insert into wide(id) select generate_series(t*1000+1,t*1000+1000); commit; end loop; end $$;
insert into done values(1);

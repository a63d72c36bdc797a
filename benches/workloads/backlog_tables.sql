-- 500k inserts that go round 500 tables, in 100-row transactions
create publication p for table done;
select format('create table orders_%s(like orders including all)', n), format('alter publication p add table orders_%s', n)
 from generate_series(0,499) n \gexec
select pg_create_logical_replication_slot('tables','pgoutput');
do $$ begin for t in 0..4999 loop
 execute format('insert into orders_%s select m.* from generate_series($1+1,$1+100) g, mk(g,0) m', t%500) using t*100;
 commit; end loop; end $$;
insert into done values(1);

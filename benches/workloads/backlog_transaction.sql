-- :rows inserts in one transaction
create publication p for table orders, done;
select pg_create_logical_replication_slot('transaction','pgoutput');
insert into orders select m.* from generate_series(1,:rows) g, mk(g,0) m;
insert into done values(1);

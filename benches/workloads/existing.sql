-- :rows rows that exist before the pipeline does
insert into orders select m.* from generate_series(1,:rows) g, mk(g,0) m;
insert into done values(1);
vacuum (freeze, analyze) orders;
create publication p for table orders, done;

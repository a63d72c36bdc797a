-- inserts in 1,000-row transactions
set sql_log_bin=0;
insert into ops select s, 'I', s+1 from numbers;
set sql_log_bin=1;
call insert_all(1000);
insert into done values(1);

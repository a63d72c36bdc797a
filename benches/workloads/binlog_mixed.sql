-- interleaved changes (60% update, 30% insert, 10% delete), 100 per transaction, on a fifth as many existing rows
set sql_log_bin=0, @tenth=:rows div 10;
insert into ops select -1-s, 'I', s+1 from numbers where s<2*@tenth;
insert into orders select id, customer_id, status, amount, concat(note,'.'), attrs, created_at, paid from changes;
insert into ops select s, case when s%10 in (1,4,7) then 'I' when s%10=9 then 'D' else 'U' end,
  case when s%10 in (1,4,7) then 2*@tenth+1+(s div 10)*3+(s%10) div 3
       when s%10=9 then @tenth+1+(s div 10)*7919%@tenth
       else 1+crc32(s)%@tenth end from numbers;
set sql_log_bin=1;
call apply_all(100);
insert into done values(1);

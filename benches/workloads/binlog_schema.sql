-- the row of schema.sql. Only these two tables and the backlog are in the binlog
create table orders(id bigint primary key, customer_id int, status varchar(16), amount decimal(12,2), note varchar(100),
  attrs json, created_at timestamp(6) null, paid boolean);
create table done(id int primary key);
set sql_log_bin=0, cte_max_recursion_depth=1000000000;
create table numbers(s int primary key);
insert into numbers with recursive n(s) as (select 0 union all select s+1 from n where s+1<:rows) select s from n;
-- what a backlog does to which key, and the row that it writes
create table ops(seq int primary key, op char(1), k bigint);
create view changes as select seq, op, k as id, k*7919%100000 as customer_id, elt(1+(k+seq)%4,'new','paid','shipped','cancelled') as status,
  ((k+seq)*104729%10000000)/100 as amount, concat('order note ',md5(k+seq),' leave at door 12') as note,
  json_object('channel',elt(1+k%3,'web','app','pos'),'sku',concat('SKU-',lpad((k+seq)*31%1000000,6,'0')),'qty',1+k%9,'gift',k%7=0,'region','eu-1') as attrs,
  timestamp'2026-01-01 00:00:00'+interval k*1000123 microsecond as created_at, (k+seq)%2=0 as paid from ops;
create procedure insert_all(size int) begin
  declare s int default 0;
  while s<:rows do
    insert into orders select id, customer_id, status, amount, note, attrs, created_at, paid from changes where seq between s and s+size-1;
    set s=s+size;
  end while;
end;
create procedure apply_all(size int) begin
  declare s int default 0;
  while s<:rows do
    if s%size=0 then start transaction; end if;
    case (select op from ops where seq=s)
      when 'U' then update orders o join changes c using (id)
        set o.status=c.status, o.amount=c.amount, o.note=c.note, o.attrs=c.attrs, o.paid=c.paid where seq=s;
      when 'I' then insert into orders select id, customer_id, status, amount, note, attrs, created_at, paid from changes where seq=s;
      else delete o from orders o join ops on id=k where seq=s;
    end case;
    set s=s+1;
  end while;
  commit;
end;

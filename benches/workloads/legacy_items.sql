-- four tenths, with a key of two columns
create table tbl_order_item(order_id bigint not null, line smallint not null, owner_id int not null, title varchar(120) not null,
  qty smallint not null, price decimal(10,2) not null, shipped date, primary key(order_id, line)) default charset=utf8mb4;
insert into tbl_order_item select (seq+1) div 2, (seq+1)%2, seq*104729%2000000,
  concat(elt(1+seq%3,'Cotton shirt','Garden chair','Coffee maker'),', model ',hex(seq*2654435761%4294967296),', boxed with a printed manual and spare parts'),
  1+seq%9, (seq*7919%100000)/100, date'2012-01-01'+interval seq div 8000 day from seq_1_to_:rows;

-- existing rows of about 205 bytes as text
create table orders(id bigint primary key, customer_id int, status varchar(16), amount decimal(12,2), note varchar(100),
  attrs json, created_at datetime(6), paid boolean) engine=innodb default charset=utf8mb4;
insert into orders select seq, seq*7919%100000, elt(1+seq%4,'new','paid','shipped','cancelled'), (seq*104729%10000000)/100,
  concat('order note ',md5(seq),' leave at door 12'),
  json_object('channel',elt(1+seq%3,'web','app','pos'),'sku',concat('SKU-',lpad(seq*31%1000000,6,'0')),'qty',1+seq%9,'gift',seq%7=0,'region','eu-1'),
  timestamp'2026-01-01 00:00:00'+interval seq*1000123 microsecond, seq%2=0 from seq_1_to_:rows;
analyze table orders;

-- two tenths, of which the filter leaves out one in twenty
create table tbl_order(id bigint primary key auto_increment, cust_id int unsigned not null, status varchar(16) not null,
  total decimal(12,2) not null, note varchar(100), created datetime not null) default charset=utf8mb4;
insert into tbl_order select seq, 1+seq*7919%7000000, if(seq%20=0,'deleted',elt(1+seq%3,'new','paid','shipped')), (seq*104729%10000000)/100,
  concat('order note ',md5(seq),' leave at door 12'), timestamp'2012-01-01 00:00:00'+interval seq*20 second from seq_1_to_:rows;

-- a tenth of the rows, in latin1
create table tbl_customer(id int unsigned primary key auto_increment, email varchar(100) not null, full_name varchar(60),
  street varchar(80), country char(2), newsletter tinyint(1) not null default 0, created datetime not null) default charset=latin1;
insert into tbl_customer select seq, concat('customer',seq,'@shop',seq%97,'.example'),
  concat(elt(1+seq%4,'Zoë','Anna','René','Mark'),' ',hex(seq*2654435761%4294967296)),
  concat(seq%300,' Long Market Street, flat ',seq%41), elt(1+seq%3,'DE','FR','GB'), seq%5=0,
  timestamp'2012-01-01 00:00:00'+interval seq*40 second from seq_1_to_:rows;

-- three tenths, with a serialized PHP array in latin1
create table tbl_attribute(id bigint primary key auto_increment, owner_id int not null, kind enum('size','colour','pack') not null,
  data text, updated timestamp null) default charset=latin1;
insert into tbl_attribute select seq, seq*7919%2000000, 1+seq%3,
  concat('a:4:{s:3:"sku";s:10:"SKU-',100000+seq*31%900000,'";s:3:"qty";i:',1+seq%9,';s:4:"tone";s:4:"',elt(1+seq%4,'blue','grün','grey','rosé'),
    '";s:3:"dim";a:2:{i:0;d:',seq%90,'.5;i:1;b:',seq%2,';}}'),
  timestamp'2015-01-01 00:00:00'+interval seq*7 second from seq_1_to_:rows;

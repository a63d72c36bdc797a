-- the same rows with a serialized PHP array of about 190 bytes; the view has the JSON that must come of it
create view parts as select seq, elt(1+seq%3,'web','app','pos') as channel, concat('SKU-',lpad(seq*31%1000000,6,'0')) as sku,
  1+seq%9 as qty, seq%7=0 as gift, concat(seq%500,'.25') as weight, elt(1+seq%4,'Leeds','Lyon','Köln','Porto') as city
  from seq_1_to_:rows;
create table orders(id bigint primary key, customer_id int, status varchar(16), amount decimal(12,2), note varchar(100),
  attrs text, created_at datetime(6), paid boolean) engine=innodb default charset=utf8mb4;
insert into orders select seq, seq*7919%100000, elt(1+seq%4,'new','paid','shipped','cancelled'), (seq*104729%10000000)/100,
  concat('order note ',md5(seq),' leave at door 12'),
  concat('a:6:{s:7:"channel";s:3:"',channel,'";s:3:"sku";s:10:"',sku,'";s:3:"qty";i:',qty,';s:4:"gift";b:',gift,
    ';s:4:"ship";a:2:{s:4:"city";s:',length(city),':"',city,'";s:2:"kg";d:',weight,';}s:4:"tags";a:2:{i:0;s:4:"eu-1";i:1;N;}}'),
  timestamp'2026-01-01 00:00:00'+interval seq*1000123 microsecond, seq%2=0 from parts;
create view expected as select id, customer_id, status, amount, note, created_at, paid,
  concat('{"channel":"',channel,'","sku":"',sku,'","qty":',qty,',"gift":',if(gift,'true','false'),
    ',"ship":{"city":"',city,'","kg":',weight,'},"tags":["eu-1",null]}') as attrs
  from parts straight_join orders on id=seq;
analyze table orders;

-- keys the orders by random UUIDs, before they are filled; mk goes on returning the old table's rows
alter table orders rename to order_fields;
create table orders(like order_fields, key uuid primary key default gen_random_uuid(), unique (id));

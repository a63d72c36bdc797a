-- keys the orders by random UUIDs, before they are filled
alter table orders drop constraint orders_pkey, add unique (id), add key uuid primary key default gen_random_uuid();

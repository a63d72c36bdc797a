-- a second unique index, which a replica has to keep while it applies the mixed backlog
create unique index if not exists orders_created_at on orders(created_at);

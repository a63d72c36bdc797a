-- A small legacy database for legacy-migration.yaml, for MySQL or MariaDB.
CREATE TABLE tbl_users (
    id int PRIMARY KEY AUTO_INCREMENT, mail varchar(100) NOT NULL, passwd char(32), active char(1) NOT NULL,
    last_login datetime
) CHARSET latin1;
CREATE TABLE tbl_products (id int PRIMARY KEY AUTO_INCREMENT, name varchar(100) NOT NULL, price varchar(20)) CHARSET latin1;
CREATE TABLE tbl_product_meta (
    id int PRIMARY KEY AUTO_INCREMENT, owner_id int NOT NULL, owner_type varchar(20) NOT NULL, data text
) CHARSET latin1;
CREATE TABLE tbl_orders (id int PRIMARY KEY AUTO_INCREMENT, user_id int NOT NULL, status varchar(10), created int) CHARSET latin1;

SET sql_mode = '';
INSERT INTO tbl_users VALUES
    (1, 'ada@example.com', NULL, 'Y', '2011-03-04 10:00:00'), (2, 'bo@example.com', NULL, 'N', '0000-00-00 00:00:00');
INSERT INTO tbl_products VALUES (1, 'Kettle', '24.90'), (2, 'Teapot', '18');
INSERT INTO tbl_product_meta VALUES
    (1, 1, 'product', 'a:2:{s:6:"colour";s:4:"grün";s:5:"sizes";a:2:{i:0;i:1;i:1;i:2;}}'),
    (2, 2, 'product', 'a:0:{}'),
    (3, 1, 'banner', 'N;');
INSERT INTO tbl_orders VALUES (1, 1, 'paid', 1325376000), (2, 2, 'test', 1325376001);

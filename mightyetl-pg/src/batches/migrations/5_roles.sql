CREATE TABLE roles (
    id serial PRIMARY KEY,
    name varchar(20) NOT NULL UNIQUE
);
INSERT INTO roles (name) VALUES ('ROLE_USER'), ('ROLE_ADMIN');

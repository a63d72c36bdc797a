CREATE TABLE user_roles (
    user_id integer REFERENCES users (id),
    role_id integer REFERENCES roles (id),
    PRIMARY KEY (user_id, role_id)
);

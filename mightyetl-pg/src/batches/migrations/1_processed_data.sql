CREATE TABLE processed_data (
    id bigserial PRIMARY KEY,
    data text NOT NULL,
    created_at timestamp DEFAULT CURRENT_TIMESTAMP
);

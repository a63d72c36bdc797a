CREATE TABLE etl_idempotency_records (
    idempotency_key_hash char(64) PRIMARY KEY
        CONSTRAINT etl_idempotency_key_hash_format CHECK (idempotency_key_hash ~ '^[0-9a-f]{64}$'),
    request_digest char(64) NOT NULL CONSTRAINT etl_request_digest_format CHECK (request_digest ~ '^[0-9a-f]{64}$'),
    response_body text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX etl_idempotency_created_at_index ON etl_idempotency_records (created_at);

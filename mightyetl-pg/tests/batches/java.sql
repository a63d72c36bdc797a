-- The Java service's tables, apart from processed_data.
CREATE TABLE flyway_schema_history (installed_rank integer PRIMARY KEY, version varchar(50), success boolean NOT NULL);
INSERT INTO flyway_schema_history VALUES (1, '1', true), (2, '2', true);

CREATE TABLE etl_idempotency_records (
    idempotency_key_hash CHAR(64) PRIMARY KEY,
    request_digest CHAR(64) NOT NULL,
    response_body TEXT NOT NULL,
    created_at TIMESTAMPTZ NOT NULL DEFAULT CURRENT_TIMESTAMP,
    CONSTRAINT etl_idempotency_key_hash_format CHECK (idempotency_key_hash ~ '^[0-9a-f]{64}$'),
    CONSTRAINT etl_request_digest_format CHECK (request_digest ~ '^[0-9a-f]{64}$')
);
CREATE INDEX etl_idempotency_created_at_index ON etl_idempotency_records (created_at);

CREATE TABLE etl_job_records (
    job_record_id UUID PRIMARY KEY,
    principal_scope_hash CHAR(64) NOT NULL,
    submission_key_hash CHAR(64) NOT NULL,
    request_digest CHAR(64) NOT NULL,
    request_payload TEXT,
    job_status VARCHAR(32) NOT NULL DEFAULT 'PENDING',
    attempt_count INTEGER NOT NULL DEFAULT 0,
    failure_code VARCHAR(128),
    created_at TIMESTAMPTZ NOT NULL DEFAULT CURRENT_TIMESTAMP,
    updated_at TIMESTAMPTZ NOT NULL DEFAULT CURRENT_TIMESTAMP,
    CONSTRAINT etl_job_submission_scope_unique UNIQUE (principal_scope_hash, submission_key_hash),
    CHECK (principal_scope_hash || submission_key_hash || request_digest ~ '^[0-9a-f]{192}$'),
    CHECK (job_status IN ('PENDING', 'RUNNING') AND request_payload IS NOT NULL
        OR job_status IN ('SUCCEEDED', 'FAILED') AND request_payload IS NULL),
    CHECK (attempt_count >= 0),
    CHECK (failure_code IS NULL OR failure_code ~ '^[a-z][a-z0-9_]{2,127}$')
);
CREATE INDEX etl_job_status_created_index ON etl_job_records (job_status, created_at);

CREATE TABLE roles (id SERIAL PRIMARY KEY, name VARCHAR(20) NOT NULL UNIQUE);
INSERT INTO roles (name) VALUES ('ROLE_USER'), ('ROLE_ADMIN');
CREATE TABLE users (id SERIAL PRIMARY KEY, username VARCHAR(50) NOT NULL UNIQUE, password VARCHAR(100) NOT NULL);
CREATE TABLE user_roles (user_id INTEGER REFERENCES users, role_id INTEGER REFERENCES roles, PRIMARY KEY (user_id, role_id));

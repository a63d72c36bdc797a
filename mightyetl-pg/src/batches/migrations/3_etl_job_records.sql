CREATE TABLE etl_job_records (
    job_record_id uuid PRIMARY KEY,
    principal_scope_hash char(64) NOT NULL CHECK (principal_scope_hash ~ '^[0-9a-f]{64}$'),
    submission_key_hash char(64) NOT NULL CHECK (submission_key_hash ~ '^[0-9a-f]{64}$'),
    request_digest char(64) NOT NULL CHECK (request_digest ~ '^[0-9a-f]{64}$'),
    request_payload text,
    job_status varchar(32) NOT NULL DEFAULT 'PENDING'
        CHECK (job_status IN ('PENDING', 'RUNNING', 'SUCCEEDED', 'FAILED')),
    attempt_count integer NOT NULL DEFAULT 0 CHECK (attempt_count >= 0),
    failure_code varchar(128) CHECK (failure_code ~ '^[a-z][a-z0-9_]{2,127}$'),
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    CONSTRAINT etl_job_submission_scope_unique UNIQUE (principal_scope_hash, submission_key_hash),
    CHECK ((request_payload IS NOT NULL) = (job_status IN ('PENDING', 'RUNNING')))
);
CREATE INDEX etl_job_status_created_index ON etl_job_records (job_status, created_at);

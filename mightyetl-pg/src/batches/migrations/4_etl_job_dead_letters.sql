CREATE TABLE etl_job_dead_letters (
    job_record_id uuid PRIMARY KEY,
    request_payload text NOT NULL,
    reason text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
-- Another role may own etl_job_records, and jobs work without either of these.
DO $$ BEGIN
    BEGIN
        ALTER TABLE etl_job_dead_letters ADD FOREIGN KEY (job_record_id) REFERENCES etl_job_records ON DELETE CASCADE;
    EXCEPTION WHEN insufficient_privilege THEN NULL;
    END;
    BEGIN
        CREATE INDEX IF NOT EXISTS etl_job_listing_index
            ON etl_job_records (principal_scope_hash, created_at, job_record_id);
    EXCEPTION WHEN insufficient_privilege THEN NULL;
    END;
END $$;

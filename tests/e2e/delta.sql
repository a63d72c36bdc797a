CREATE TYPE mood AS ENUM ('calm', 'it''s "odd"');
CREATE TYPE point_in AS (x int, label text);
CREATE TABLE kinds (
    id bigint PRIMARY KEY, flag boolean, small smallint, whole int, single real, twice float8, price numeric(12, 2),
    widest numeric(38, 10), beyond numeric(50, 5), free numeric, cash money, words text, padded char(4), bytes bytea,
    day date, wall timestamp, instant timestamptz, clock time, zoned timetz, span interval, uid uuid, raw json, doc jsonb,
    feeling mood, pair point_in, address inet, bits varbit, stretch int4range,
    numbers int[], texts text[], prices numeric(6, 2)[], instants timestamptz[], blobs bytea[]
);
-- The lowest values, the highest, odd ones, and none. Rows with ids below zero stay as they are.
INSERT INTO kinds VALUES
    (-9223372036854775808, false, -32768, -2147483648, '-Infinity', '-Infinity', -9999999999.99,
     -9999999999999999999999999999.9999999999, -1e44 - 0.00001, '-Infinity', '-92233720368547758.08', '', '', '',
     '0001-01-01', '0001-01-01', '0001-01-01 00:00+00', '00:00', '00:00+15:59', '-178000000 years',
     '00000000-0000-0000-0000-000000000000', 'null', 'null', 'calm', (NULL, NULL), '0.0.0.0/0', '', 'empty',
     '{}', '{}', '{}', '{}', '{}'),
    (-3, true, 32767, 2147483647, 3.4028235e38, 1.7976931348623157e308, 9999999999.99,
     9999999999999999999999999999.9999999999, 1e44 + 0.00001, 1e100 + 1e-100, '92233720368547758.07',
     repeat(U&'\+10FFFF', 100), 'zzzz', '\xffffff', '9999-12-31', '9999-12-31 23:59:59.999999',
     '9999-12-31 23:59:59.999999+00', '24:00', '24:00-15:59', '178000000 years 1 microsecond',
     'ffffffff-ffff-ffff-ffff-ffffffffffff', '{"a": 1,  "a": 2.50}', '{"n": 1e40}', 'it''s "odd"', (1, 'a,"b")'),
     'ffff::1', '10101', '[1,)', '{2147483647,NULL}', ARRAY['NULL', NULL, '', 'a,"b"\{}'], '{-9999.99,NULL}',
     '{"1969-12-31 23:59:59.999999+00"}', ARRAY['\x00'::bytea, '', NULL]),
    (-2, NULL, 0, 0, 'NaN', '-0', -0.01, 0.0000000001, 'NaN', 1.500, '-0.01', E'tab\t"quote"\r\nback\\slash é 漢 🦆', 'é',
     '\x005c', '1582-10-10', '1969-12-31 23:59:59.999999', '1883-11-18 12:00:00.000001-05:50:36', '12:00:00.000001',
     NULL, '1 mon -1 day', NULL, E'[\n]', '"text"', NULL, NULL, NULL, NULL, NULL, '{NULL}', '{NULL}', NULL, NULL, NULL);
INSERT INTO kinds (id) VALUES (-1);

-- Row `id`, in its version `n`.
CREATE FUNCTION fill(id int, n int) RETURNS void LANGUAGE sql AS $$
    INSERT INTO kinds (id, flag, whole, single, twice, price, widest, free, words, bytes, day, wall, instant, uid, doc, numbers)
    VALUES (id, n % 2 = 0, n, n / 7.0, n / 3.0, n / 100.0, n / 7.0, n / 7.0, 'v' || n, int4send(n), date '2020-01-01' + n,
        timestamp '2020-01-01' + n * interval '1.000001 s', to_timestamp(n + 0.000999), md5(n::text)::uuid,
        jsonb_build_object('n', n), ARRAY[n, id])
    ON CONFLICT (id) DO UPDATE SET whole = excluded.whole, price = excluded.price, instant = excluded.instant
$$;
SELECT fill(id, id) FROM generate_series(1, 1500) id;

-- Each body is stored out of line, so an update that leaves it alone does not send it.
CREATE TABLE documents (id uuid PRIMARY KEY, n int, body text);
ALTER TABLE documents ALTER body SET STORAGE EXTERNAL;
INSERT INTO documents SELECT md5(n::text)::uuid, 0, repeat(md5(n::text), 80) FROM generate_series(1, 150) n;

CREATE TABLE pairs (region text, id int, n int, PRIMARY KEY (region, id));
INSERT INTO pairs SELECT 'é' || n % 3, n, 0 FROM generate_series(1, 3000) n;

CREATE TABLE keyless (id int, n int);
ALTER TABLE keyless REPLICA IDENTITY FULL;
INSERT INTO keyless SELECT n / 3, nullif(n % 2, 0) FROM generate_series(1, 450) n;

CREATE TABLE emptied (id int PRIMARY KEY, n int);
INSERT INTO emptied SELECT n, 0 FROM generate_series(1, 100) n;

CREATE TABLE unused (id int PRIMARY KEY);

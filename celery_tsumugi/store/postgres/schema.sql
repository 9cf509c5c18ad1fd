-- The tables. The functions that work on them are in functions.sql.

SELECT pg_advisory_xact_lock(1953721703, -1);

CREATE TABLE IF NOT EXISTS tsumugi_cells (
    key text COLLATE "C",
    field text COLLATE "C",
    value text NOT NULL,
    PRIMARY KEY (key, field)
);

-- Names may be too long for an index, so `id` is a long name's digest.
CREATE TABLE IF NOT EXISTS tsumugi_members (
    key text COLLATE "C",
    id text COLLATE "C",
    name text COLLATE "C" NOT NULL,
    score float8 NOT NULL,
    PRIMARY KEY (key, id)
);
CREATE INDEX IF NOT EXISTS tsumugi_members_order ON tsumugi_members (key, score, id);

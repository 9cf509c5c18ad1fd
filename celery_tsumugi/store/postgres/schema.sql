-- The tables, and the transaction as a function; model/transaction.py says what it means.
-- As one statement it costs one round trip, and a frozen client can never hold a lock.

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

-- STABLE, so that all reads of one statement see one snapshot.
CREATE OR REPLACE FUNCTION tsumugi_read_1(questions jsonb) RETURNS jsonb[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    answers jsonb[] := '{}';
    answer jsonb;
    q jsonb;
    k text;
    part text;
BEGIN
    FOR i IN 0 .. jsonb_array_length(questions) - 1 LOOP
        q := questions -> i;
        k := q ->> 1;
        part := q ->> 2;
        CASE q ->> 0
        WHEN 'cell' THEN
            SELECT to_jsonb(value) INTO answer FROM tsumugi_cells WHERE key = k AND field = part;
        WHEN 'member' THEN
            SELECT to_jsonb(score) INTO answer FROM tsumugi_members WHERE key = k AND id = part;
        WHEN 'size' THEN
            SELECT to_jsonb(greatest(count(*), part::int)) INTO answer
            FROM (SELECT FROM tsumugi_members WHERE key = k LIMIT (q ->> 3)::int) AS counted;
        WHEN 'exists' THEN
            answer := to_jsonb(EXISTS (SELECT FROM tsumugi_cells WHERE key = k)
                OR EXISTS (SELECT FROM tsumugi_members WHERE key = k));
        WHEN 'ascending' THEN
            answer := to_jsonb(ARRAY(
                SELECT jsonb_build_array(name, score) FROM tsumugi_members
                WHERE key = k AND score > (q ->> 3)::float8 AND score <= (q ->> 4)::float8
                ORDER BY score, id LIMIT part::int));
        WHEN 'descending' THEN
            answer := to_jsonb(ARRAY(
                SELECT jsonb_build_array(name, score) FROM tsumugi_members
                WHERE key = k AND score > (q ->> 3)::float8 AND score <= (q ->> 4)::float8
                ORDER BY score DESC, id DESC LIMIT part::int));
        END CASE;
        answers[i + 1] := coalesce(answer, 'null');
    END LOOP;
    RETURN answers;
END $$;

-- The tables are small and churn, so their statistics mislead: the settings pin index plans.
CREATE OR REPLACE FUNCTION tsumugi_transact_1(plan jsonb) RETURNS text
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan SET extra_float_digits = 1
AS $$
DECLARE
    ops jsonb;
    op jsonb;
    k text;
    part text;
    found_now jsonb;
    placed float8;
    total bigint;
    totals bigint[] := '{}';
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE EXCEPTION 'celery-tsumugi needs default_transaction_isolation = read committed';
    END IF;

    -- The caller sorted them, so no two transactions wait for each other.
    ops := plan -> 'locks';
    FOR i IN 0 .. jsonb_array_length(ops) - 1 LOOP
        IF (ops -> i -> 1)::bool THEN
            PERFORM pg_advisory_xact_lock(1953721703, (ops -> i -> 0)::int);
        ELSE
            PERFORM pg_advisory_xact_lock_shared(1953721703, (ops -> i -> 0)::int);
        END IF;
    END LOOP;

    SELECT to_jsonb(tsumugi_read_1(plan -> 'guards')) INTO found_now;
    IF found_now <> plan -> 'expected' THEN
        RETURN jsonb_build_array(false, extract(epoch FROM clock_timestamp()), found_now, totals);
    END IF;

    ops := plan -> 'writes';
    FOR i IN 0 .. jsonb_array_length(ops) - 1 LOOP
        op := ops -> i;
        k := op ->> 1;
        part := op ->> 2;
        placed := NULL;
        CASE op ->> 0
        WHEN 'put' THEN
            INSERT INTO tsumugi_cells VALUES (k, part, op ->> 3)
            ON CONFLICT (key, field) DO UPDATE SET value = excluded.value;
        WHEN 'add' THEN
            INSERT INTO tsumugi_cells AS cell
            VALUES (k, part, ((op ->> 3)::bigint + (op ->> 4)::bigint)::text)
            ON CONFLICT (key, field)
            DO UPDATE SET value = (cell.value::bigint + (op ->> 3)::bigint)::text
            RETURNING value::bigint INTO total;
            totals := totals || total;
        WHEN 'score' THEN
            placed := op ->> 4;
        WHEN 'remove' THEN
            DELETE FROM tsumugi_members WHERE key = k AND id = part;
        WHEN 'alarm' THEN
            placed := CASE WHEN total <= 0 THEN op ->> 4 END;
        WHEN 'like' THEN
            placed := coalesce(
                (SELECT score FROM tsumugi_members WHERE key = op ->> 4 AND id = part), 0);
        WHEN 'next' THEN
            placed := 1 + coalesce(
                (SELECT score FROM tsumugi_members
                 WHERE key = k AND score > (op ->> 4)::float8 AND score <= (op ->> 5)::float8
                 ORDER BY score DESC LIMIT 1),
                (op ->> 4)::float8);
        WHEN 'delete' THEN
            DELETE FROM tsumugi_cells WHERE key = k AND field = part;
        WHEN 'notify' THEN
            PERFORM pg_notify(k, '');
        WHEN 'clear' THEN
            DELETE FROM tsumugi_cells WHERE ctid = ANY (
                ARRAY(SELECT ctid FROM tsumugi_cells WHERE key = k LIMIT part::int));
            DELETE FROM tsumugi_members WHERE ctid = ANY (
                ARRAY(SELECT ctid FROM tsumugi_members WHERE key = k LIMIT part::int));
        END CASE;
        IF placed IS NOT NULL THEN
            INSERT INTO tsumugi_members VALUES (k, part, op ->> 3, placed)
            ON CONFLICT (key, id) DO UPDATE SET score = excluded.score;
        END IF;
    END LOOP;

    SELECT to_jsonb(tsumugi_read_1(plan -> 'reads')) INTO found_now;
    RETURN jsonb_build_array(true, extract(epoch FROM clock_timestamp()), found_now, totals);
END $$;

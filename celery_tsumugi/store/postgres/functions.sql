-- The transaction as a function; model/transaction.py says what it means.
-- As one statement it costs one round trip, and a frozen client can never hold a lock.
--
-- Counting a set means scanning it, so a large set whose size a guard asks for gets a *tally*:
-- the cell '#members' at its own key. A set without one is scanned. Tallying all sets would make
-- every commit wait for the one row of the timers.
--
-- These functions replace those of release 0.1.0 under the same names, and take the same plans.
-- So its workers keep the tallies right too.

SELECT pg_advisory_xact_lock(1953721703, -1);

-- If 0.1.0 has put its own functions back, they have let the tallies go stale.
DO $$
BEGIN
    IF EXISTS (
        SELECT FROM pg_proc WHERE oid = to_regprocedure('tsumugi_transact_1(jsonb)')
        AND strpos(prosrc, '#members') = 0 AND obj_description(oid, 'pg_proc') IS NOT NULL
    ) THEN
        DELETE FROM tsumugi_cells WHERE field = '#members';
    END IF;
END $$;

-- STABLE, so that all reads of one statement see one snapshot.
CREATE OR REPLACE FUNCTION tsumugi_read_1(questions jsonb) RETURNS jsonb[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    answers jsonb[] := '{}';
    answer jsonb;
    q jsonb;
    k text;
    part text;
    most int;
    size bigint;
BEGIN
    -- A bare list comes from a call that began before the functions were replaced. It may have
    -- waited for a lock while a tally was made, and would not keep that right.
    IF jsonb_typeof(questions) = 'array' THEN
        RAISE serialization_failure USING MESSAGE = 'the functions were upgraded during this call';
    END IF;
    questions := questions -> 'list';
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
            most := q ->> 3;
            size := NULL;
            IF most > 64 THEN
                SELECT value INTO size FROM tsumugi_cells WHERE key = k AND field = '#members';
            END IF;
            IF size IS NULL THEN
                SELECT count(*) INTO size
                FROM (SELECT FROM tsumugi_members WHERE key = k LIMIT most) AS counted;
            END IF;
            answer := to_jsonb(greatest(least(size, most), part::int));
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
    expected jsonb := plan -> 'expected';
    has_locks bool;
    holds bool := true;
    found_now jsonb;
    placed float8;
    total bigint;
    totals bigint[] := '{}';
    is_new bool;
    -- A set's key, for each member that it has gained or lost.
    grown text[] := '{}';
    shrunk text[] := '{}';
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE EXCEPTION 'celery-tsumugi needs default_transaction_isolation = read committed';
    END IF;

    -- The caller sorted them, so no two transactions wait for each other.
    ops := plan -> 'locks';
    FOR i IN 0 .. jsonb_array_length(ops) - 1 LOOP
        -- PERFORM would start the executor for each. An assignment does not.
        IF (ops -> i -> 1)::bool THEN
            part := pg_advisory_xact_lock(1953721703, (ops -> i -> 0)::int)::text;
        ELSE
            part := pg_advisory_xact_lock_shared(1953721703, (ops -> i -> 0)::int)::text;
        END IF;
    END LOOP;

    -- One that writes has a lock for each guard, so it may check them one by one, which is quicker.
    has_locks := jsonb_array_length(ops) > 0;
    ops := plan -> 'guards';
    FOR i IN 0 .. jsonb_array_length(ops) - 1 LOOP
        EXIT WHEN NOT (has_locks AND holds);
        op := ops -> i;
        k := op ->> 1;
        IF op ->> 0 = 'cell' THEN
            SELECT value INTO part FROM tsumugi_cells WHERE key = k AND field = op ->> 2;
            holds := part IS NOT DISTINCT FROM expected ->> i;
            CONTINUE;
        END IF;
        holds := expected -> i
            = (tsumugi_read_1(jsonb_build_object('list', jsonb_build_array(op))))[1];
        -- It is alone with a set whose size it guards, and so may start the tally.
        CONTINUE WHEN op ->> 0 <> 'size';
        CONTINUE WHEN (op ->> 3)::int <= 64;
        CONTINUE WHEN EXISTS (SELECT FROM tsumugi_cells WHERE key = k AND field = '#members');
        SELECT count(*) INTO total FROM tsumugi_members WHERE key = k;
        IF total > 64 THEN
            INSERT INTO tsumugi_cells VALUES (k, '#members', total);
        END IF;
    END LOOP;

    -- Without locks they need one snapshot, and a refusal answers them all.
    IF NOT (has_locks AND holds) THEN
        found_now := to_jsonb(tsumugi_read_1(jsonb_build_object('list', ops)));
        IF found_now <> expected THEN
            RETURN jsonb_build_array(
                false, extract(epoch FROM clock_timestamp()), found_now, totals);
        END IF;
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
            IF FOUND THEN
                shrunk := array_append(shrunk, k);
            END IF;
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
            -- A set's tally goes too.
            DELETE FROM tsumugi_cells WHERE ctid = ANY (
                ARRAY(SELECT ctid FROM tsumugi_cells WHERE key = k LIMIT part::int));
            DELETE FROM tsumugi_members WHERE ctid = ANY (
                ARRAY(SELECT ctid FROM tsumugi_members WHERE key = k LIMIT part::int));
        END CASE;
        IF placed IS NOT NULL THEN
            INSERT INTO tsumugi_members VALUES (k, part, op ->> 3, placed)
            ON CONFLICT (key, id) DO UPDATE SET score = excluded.score
            -- Only a row that was updated has been locked.
            RETURNING xmax = 0 INTO is_new;
            IF is_new THEN
                grown := array_append(grown, k);
            END IF;
        END IF;
    END LOOP;

    -- A set's writers share its lock. They lock tallies last and in order, so none deadlock.
    IF cardinality(grown) + cardinality(shrunk) > 0 THEN
        FOR k IN
            SELECT key FROM tsumugi_cells WHERE key = ANY (grown || shrunk) AND field = '#members'
            ORDER BY key
        LOOP
            total := cardinality(array_positions(grown, k))
                - cardinality(array_positions(shrunk, k));
            UPDATE tsumugi_cells SET value = value::bigint + total
            WHERE key = k AND field = '#members' RETURNING value INTO total;
            IF total = 0 THEN
                DELETE FROM tsumugi_cells WHERE key = k AND field = '#members';
            END IF;
        END LOOP;
    END IF;

    found_now := plan -> 'reads';
    IF found_now <> '[]' THEN
        found_now := to_jsonb(tsumugi_read_1(jsonb_build_object('list', found_now)));
    END IF;
    RETURN jsonb_build_array(true, extract(epoch FROM clock_timestamp()), found_now, totals);
END $$;

-- It outlasts a replacement of the function, and so shows that there may be tallies.
COMMENT ON FUNCTION tsumugi_transact_1(jsonb) IS 'Applies a transaction of celery-tsumugi.';

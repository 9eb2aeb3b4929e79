-- One step of the search in read_analysis.py. OIDs from 16384 belong to users' objects.
--
-- $1 the OIDs to expand, of any catalog    $4 the characters of the operators in SQL text
-- $2 the names in SQL text                 $5 volatile built-in functions without side effects
-- $3 the names that may be calls           $6 extensions without side effects
--
-- Each row is (kind, content). The kind is 'oid' for an object to expand next, 'tree' for a stored
-- expression, a language name for a function body, and 'opaque' for what cannot be analyzed.
WITH functions AS (
    SELECT p.*, lanname FROM pg_proc p JOIN pg_language l ON l.oid = prolang
    WHERE p.oid = ANY ($1::oid[])
), relations AS (
    SELECT oid, relkind, relrowsecurity FROM pg_class WHERE oid = ANY ($1) AND oid >= 16384
), types AS (
    SELECT * FROM pg_type WHERE oid = ANY ($1) AND oid >= 16384

-- The functions of operators and casts, each with the object that calls it.
), indirect_calls (caller, callee) AS (
    SELECT oid, unnest(ARRAY[oprcode, oprrest, oprjoin])::oid FROM pg_operator
        WHERE oid >= 16384 AND (oid = ANY ($1) OR translate(oprname, $4, '') = '')
    UNION ALL SELECT oid, castfunc FROM pg_cast
        WHERE oid >= 16384 AND (castsource < 16384 OR castsource = ANY ($1))
          AND (casttarget < 16384 OR casttarget = ANY ($1) OR castcontext = 'i')

-- Functions that the server calls with no call in the text.
), support_functions (oid) AS (
    SELECT callee FROM indirect_calls
    UNION SELECT unnest(ARRAY[typinput, typoutput, typreceive, typsend, typmodin])::oid FROM types
    UNION SELECT unnest(ARRAY[rngcanonical, rngsubdiff])::oid FROM pg_range
        WHERE rngtypid = ANY ($1)
    UNION SELECT amproc::oid FROM pg_amproc
        WHERE oid >= 16384 AND (amproclefttype < 16384 OR amproclefttype = ANY ($1))
    UNION SELECT oprcode::oid FROM pg_amop a JOIN pg_operator o ON o.oid = amopopr
        WHERE a.oid >= 16384 AND (amoplefttype < 16384 OR amoplefttype = ANY ($1))

    -- The planner evaluates the immutable calls with constant arguments in these expressions.
    UNION SELECT p.oid FROM (
        SELECT concat(indexprs, indpred) FROM pg_index WHERE indrelid = ANY ($1)
        UNION ALL SELECT conbin::text FROM pg_constraint WHERE conrelid = ANY ($1)
        UNION ALL SELECT stxexprs::text FROM pg_statistic_ext WHERE stxrelid = ANY ($1)
        UNION ALL SELECT partexprs::text FROM pg_partitioned_table WHERE partrelid = ANY ($1)
    ) AS expressions (tree), regexp_matches(tree, 'funcid ([0-9]+)', 'g') AS match, pg_proc p
    WHERE p.oid = match[1]::oid AND provolatile = 'i'

), user_objects (oid) AS (
    SELECT oid FROM pg_class WHERE relname = ANY ($2::text[]::name[])
    UNION SELECT oid FROM pg_type WHERE typname = ANY ($2::text[]::name[])
    UNION SELECT inhrelid FROM pg_inherits WHERE inhparent = ANY ($1)
    UNION SELECT atttypid FROM pg_attribute WHERE attrelid = ANY ($1)
    UNION SELECT reltype FROM pg_class WHERE oid = ANY ($1)
    UNION SELECT unnest(ARRAY[typbasetype, typelem, typarray, typrelid]) FROM types
    UNION SELECT unnest(ARRAY[rngtypid, rngsubtype]) FROM pg_range
        WHERE rngtypid = ANY ($1) OR rngmultitypid = ANY ($1)
    UNION SELECT unnest(proargtypes::oid[] || proallargtypes || prorettype) FROM functions
    -- An extension's non-volatile support functions in C are trusted like the server's own.
    UNION SELECT p.oid FROM support_functions JOIN pg_proc p USING (oid)
        JOIN pg_language l ON l.oid = prolang
        WHERE lanname NOT IN ('c', 'internal') OR provolatile = 'v' OR NOT EXISTS (
            SELECT FROM pg_depend
            WHERE classid = 'pg_proc'::regclass AND objid = p.oid AND deptype IN ('e', 'i'))

-- The stable functions in this list run a query or a domain check that an argument names.
), safe_builtins AS NOT MATERIALIZED (
    SELECT oid, prosrc FROM pg_proc
    WHERE oid < 16384 AND (provolatile <> 'v' OR proname = ANY ($5::text[]))
      AND proname !~ '_to_xml|^pg_input_|^(domain|record|array|range|multirange)_in$'
)
SELECT 'oid', oid::text FROM user_objects WHERE oid >= 16384
UNION ALL SELECT 'oid', oid::text FROM pg_proc WHERE proname = ANY ($3::text[]::name[])
UNION ALL SELECT 'oid', callee::text FROM indirect_calls WHERE caller NOT IN (
    SELECT objid FROM pg_depend
    WHERE classid IN ('pg_operator'::regclass, 'pg_cast'::regclass) AND deptype = 'e')
UNION ALL SELECT 'oid', unnest(ARRAY[aggtransfn, aggfinalfn, aggcombinefn, aggserialfn,
        aggdeserialfn, aggmtransfn, aggminvtransfn, aggmfinalfn])::oid::text
    FROM pg_aggregate WHERE aggfnoid::oid = ANY ($1) AND aggfnoid::oid >= 16384

UNION ALL SELECT 'tree', ev_action::text FROM relations r JOIN pg_rewrite ON ev_class = r.oid
    WHERE relkind = 'v' AND ev_type = '1'
UNION ALL SELECT 'tree', concat(polqual) FROM relations r JOIN pg_policy ON polrelid = r.oid
    WHERE relrowsecurity AND polcmd IN ('r', '*')
UNION ALL SELECT 'tree', concat(conbin) FROM types t JOIN pg_constraint ON contypid = t.oid
UNION ALL SELECT 'tree', concat(proargdefaults, prosqlbody) FROM functions WHERE oid >= 16384

UNION ALL SELECT 'opaque', '' FROM relations WHERE relkind = 'f'
UNION ALL SELECT CASE WHEN f.oid < 16384 THEN 'opaque' ELSE lanname::text END, prosrc
    FROM functions f WHERE NOT CASE
        WHEN f.oid < 16384 THEN EXISTS (SELECT FROM safe_builtins b WHERE b.oid = f.oid)
        WHEN prokind = 'a' OR prosqlbody IS NOT NULL THEN true  -- expanded above
        WHEN lanname = 'internal' THEN EXISTS (SELECT FROM safe_builtins b WHERE b.prosrc = f.prosrc)
        WHEN lanname = 'c' THEN provolatile <> 'v' AND EXISTS (
            SELECT FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
            WHERE classid = 'pg_proc'::regclass AND objid = f.oid AND extname = ANY ($6::text[]))
        ELSE false END

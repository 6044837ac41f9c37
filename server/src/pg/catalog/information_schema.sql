-- What follows from pg_class, pg_attribute and pg_constraint.

CREATE TEMP VIEW _columns AS
SELECT nspname, relname, relkind, a.*, typname, typelem
FROM pg_attribute a JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
JOIN pg_type t ON t.oid = atttypid WHERE relkind <> 'i';

INSERT INTO pg_tables (schemaname, tablename, tableowner, hasindexes)
SELECT nspname, relname, _user, relhasindex FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace, _session
WHERE relkind = 'r';

INSERT INTO pg_stat_user_tables (relid, schemaname, relname, n_live_tup)
SELECT oid, 'public', relname, reltuples FROM pg_class WHERE relkind = 'r' AND relnamespace = 2200;

INSERT INTO pg_views SELECT nspname, relname, _user, _definition
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace JOIN _objects ON _oid = c.oid, _session WHERE relkind = 'v';

INSERT INTO pg_indexes SELECT 'public', relname, _name, NULL, _definition
FROM pg_index JOIN pg_class c ON c.oid = indrelid JOIN _objects ON _oid = indexrelid;

CREATE TABLE information_schema.schemata AS
SELECT _database AS catalog_name, nspname AS schema_name, _user AS schema_owner FROM pg_namespace, _session;

CREATE TABLE information_schema.tables AS
SELECT _database AS table_catalog, nspname AS table_schema, relname AS table_name,
    iif(relkind = 'v', 'VIEW', 'BASE TABLE') AS table_type, 'NO' AS is_insertable_into, 'NO' AS is_typed
FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace, _session WHERE relkind <> 'i';

CREATE TABLE information_schema.views AS
SELECT _database AS table_catalog, schemaname AS table_schema, viewname AS table_name, definition AS view_definition,
    'NONE' AS check_option, 'NO' AS is_updatable
FROM pg_views, _session;

CREATE TABLE information_schema.columns AS
SELECT _database AS table_catalog, nspname AS table_schema, relname AS table_name, attname AS column_name,
    attnum AS ordinal_position, NULL AS column_default, iif(attnotnull, 'NO', 'YES') AS is_nullable,
    iif(typelem > 0, 'ARRAY', format_type(atttypid, -1)) AS data_type,
    NULL AS character_maximum_length, NULL AS character_octet_length,
    CASE typname WHEN 'numeric' THEN (atttypmod - 4) >> 16 WHEN 'int2' THEN 16 WHEN 'int4' THEN 32 WHEN 'int8' THEN 64
        WHEN 'float4' THEN 24 WHEN 'float8' THEN 53 END AS numeric_precision,
    CASE WHEN typname = 'numeric' THEN 10 WHEN typname GLOB '*[248]' AND typelem = 0 THEN 2 END AS numeric_precision_radix,
    CASE WHEN typname = 'numeric' THEN (atttypmod - 4) & 65535 WHEN typname GLOB 'int?' THEN 0 END AS numeric_scale,
    CASE WHEN typname = 'date' THEN 0 WHEN typname GLOB 'time*' THEN 6 END AS datetime_precision,
    NULL AS character_set_name, NULL AS collation_name, NULL AS domain_name,
    _database AS udt_catalog, 'pg_catalog' AS udt_schema, typname AS udt_name,
    'NO' AS is_identity, NULL AS identity_generation, 'NEVER' AS is_generated, NULL AS generation_expression,
    'NO' AS is_updatable
FROM _columns, _session;

CREATE TABLE information_schema.table_constraints AS
SELECT _database AS constraint_catalog, 'public' AS constraint_schema, conname AS constraint_name,
    _database AS table_catalog, 'public' AS table_schema, _name AS table_name,
    CASE contype WHEN 'p' THEN 'PRIMARY KEY' WHEN 'u' THEN 'UNIQUE' ELSE 'FOREIGN KEY' END AS constraint_type,
    'NO' AS is_deferrable, 'NO' AS initially_deferred, 'YES' AS enforced
FROM pg_constraint JOIN _objects ON _oid = conrelid, _session;

CREATE TABLE information_schema.key_column_usage AS
SELECT _database AS constraint_catalog, 'public' AS constraint_schema, conname AS constraint_name,
    _database AS table_catalog, 'public' AS table_schema, relname AS table_name, attname AS column_name,
    key + 1 AS ordinal_position, iif(contype = 'f', key + 1, NULL) AS position_in_unique_constraint
FROM pg_constraint, json_each(conkey) JOIN _columns ON attrelid = conrelid AND attnum = value, _session;

CREATE TABLE information_schema.constraint_column_usage AS
SELECT _database AS table_catalog, 'public' AS table_schema, relname AS table_name, attname AS column_name,
    _database AS constraint_catalog, 'public' AS constraint_schema, conname AS constraint_name
FROM pg_constraint, json_each(coalesce(confkey, conkey))
JOIN _columns ON attrelid = iif(contype = 'f', confrelid, conrelid) AND attnum = value, _session;

CREATE TABLE information_schema.referential_constraints AS
SELECT _database AS constraint_catalog, 'public' AS constraint_schema, conname AS constraint_name,
    _database AS unique_constraint_catalog, 'public' AS unique_constraint_schema, _name AS unique_constraint_name,
    'NONE' AS match_option, 'NO ACTION' AS update_rule, 'NO ACTION' AS delete_rule
FROM pg_constraint JOIN _objects ON _oid = conindid, _session WHERE contype = 'f';

CREATE TABLE information_schema.table_privileges AS
SELECT _user AS grantor, _user AS grantee, table_catalog, table_schema, table_name, 'SELECT' AS privilege_type,
    'NO' AS is_grantable
FROM information_schema.tables, _session;

CREATE TABLE information_schema.character_sets AS SELECT 'UTF8' AS character_set_name;

CREATE TABLE information_schema.routines (specific_name, routine_catalog, routine_schema, routine_name, routine_type, data_type);

DROP VIEW _columns;

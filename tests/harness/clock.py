"""Changes the speed of one database's clock."""

import sqlalchemy as sa

_FUNCTIONS = """
    CREATE SCHEMA clock;
    CREATE FUNCTION clock.clock_timestamp() RETURNS timestamptz
        RETURN timestamptz '{start}' + (pg_catalog.clock_timestamp() - '{start}') * {speed};
    CREATE FUNCTION clock.now() RETURNS timestamptz STABLE
        RETURN timestamptz '{start}' + (pg_catalog.now() - '{start}') * {speed};
    ALTER DATABASE "{database}" SET search_path = public, clock, pg_catalog"""
_NEW_DEFAULTS = """
    SELECT format('ALTER TABLE %I.%I ALTER %I SET DEFAULT clock.%s',
                  table_schema, table_name, column_name, column_default)
    FROM information_schema.columns WHERE column_default IN ('now()', 'clock_timestamp()')"""


def set_clock_speed(url, speed):
    """Call it before the app connects. Its functions hide PostgreSQL's own from new connections."""
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    with engine.begin() as connection:
        start = connection.scalar(sa.select(sa.func.now()))
        connection.exec_driver_sql(
            _FUNCTIONS.format(start=start, speed=speed, database=engine.url.database)
        )
        connection.exec_driver_sql(";".join(connection.scalars(sa.text(_NEW_DEFAULTS))))

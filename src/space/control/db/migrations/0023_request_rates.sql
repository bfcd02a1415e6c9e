-- The requests that all API servers have let through, as a leaky bucket for each rate limit.
CREATE TABLE request_rates (
    -- An organization, or an admin's key.
    id             uuid PRIMARY KEY,
    empty_at       timestamptz NOT NULL,
    -- What the last write added, its API server, and whether the write before it was another's.
    last_cost      interval NOT NULL,
    writer         uuid NOT NULL,
    has_new_writer boolean NOT NULL
);

CREATE TABLE tsumugi_cells (
        key TEXT NOT NULL, field TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (key, field));
CREATE TABLE tsumugi_members (
        key TEXT NOT NULL, name TEXT NOT NULL, score REAL NOT NULL, PRIMARY KEY (key, name)
    ) WITHOUT ROWID;
CREATE INDEX tsumugi_members_order ON tsumugi_members (key, score);

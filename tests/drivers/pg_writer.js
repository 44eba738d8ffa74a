// Writes to `ledger` through pg's pool until it is killed, and prints each acknowledged id.
// Usage: node pg_writer.js SECRET_FOLDER FIRST_ID
'use strict';

const pg = require('pg');
const { WRITERS, ca, login, write } = require('./ledger');

const options = { ...login, max: WRITERS };
const pool = new pg.Pool({ ...options, ssl: { ca }, connectionTimeoutMillis: 2000, query_timeout: 2000, idleTimeoutMillis: 2000 }).on('error', (error) => console.error(error.message)); // documented

write((id) => pool.query('INSERT INTO ledger VALUES ($1)', [id]));

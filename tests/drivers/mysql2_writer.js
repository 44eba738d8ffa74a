// Writes to `ledger` through mysql2's pool until it is killed, and prints each acknowledged id.
// Usage: node mysql2_writer.js SECRET_FOLDER FIRST_ID
'use strict';

const net = require('node:net');
const mysql = require('mysql2/promise');
const { WRITERS, ca, login, write } = require('./ledger');

const options = { ...login, connectionLimit: WRITERS };
const pool = mysql.createPool({ ...options, ssl: { ca, verifyIdentity: true }, stream: () => net.connect(options.port, options.host).setNoDelay().setTimeout(2000, function () { this.destroy(new Error('The server is silent')); }) }); // documented

write((id) => pool.query('INSERT INTO ledger VALUES (?)', [id]));

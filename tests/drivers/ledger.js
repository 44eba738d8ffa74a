// What the programs for Node share: their arguments, and the writers.
'use strict';

const { readFileSync } = require('node:fs');
const { join } = require('node:path');
const { setTimeout: sleep } = require('node:timers/promises');

const WRITERS = 5;
const PAUSE_MS = 50;

const [folder, first] = process.argv.slice(2);
const read = (key) => readFileSync(join(folder, key), 'utf8');

/** The Secret's keys, under the names that both drivers give them. */
const login = {
  host: read('host'),
  port: Number(read('port')),
  user: read('username'),
  password: read('password'),
  database: read('database'),
};
const ca = read('ca.crt');

/** Calls `insert` with fresh ids for ever, and prints each that is acknowledged. */
function write(insert) {
  let next = Number(first);
  const writer = async () => {
    for (;;) {
      const id = next++;
      try {
        await insert(id);
        process.stdout.write(`${id}\n`);
      } catch (error) {
        console.error(String(error));
      }
      await sleep(PAUSE_MS);
    }
  };
  for (let started = 0; started < WRITERS; started++) writer();
}

module.exports = { WRITERS, ca, login, write };

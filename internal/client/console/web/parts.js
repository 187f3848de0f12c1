// The parts that both pages have.
import {h} from './dom.js';
import {objectName, pageOf} from './format.js';

const tones = {Ready: 'good', Completed: 'good', Failing: 'bad', NotReady: 'bad', Starting: 'sand', Canary: 'sand', Running: 'sea'};

export const badge = (word, tone = tones[word] ?? 'idle') => h(`span.badge.${tone}`, {}, word);

export const section = (title, ...children) => h('section', {'data-key': title}, h('h2', {}, title), children);

export const errorShare = now => now?.requests ? (now.failures ?? 0) / now.requests : 0;

// address is a link only if it is a whole web address.
export function address(text) {
  const linked = /^https?:\/\/[a-z0-9.-]+(\/[\w./~-]*)?$/.test(text);
  return linked ? h('a.address', {href: text, target: '_blank', rel: 'noreferrer'}, text) : h('span.address', {}, text);
}

export function command(text, view) {
  const whole = text + view.flags;
  return h('div.command', {}, h('code', {}, whole),
    h('button', {type: 'button', 'data-copy': whole, 'aria-label': `Copy ${whole}`}, view.copied === whole ? 'Copied' : 'Copy'));
}

const sentence = text => text.charAt(0).toUpperCase() + text.slice(1);

// problem shows what `why` says. On the overview it is brief, and leads to its application's page if it has one.
export function problem(p, view, {brief = false, linked = false} = {}) {
  const name = objectName(p);
  return h(`article.card.problem.${p.notice ? 'sand' : 'bad'}`, {'data-key': pageOf(p) + p.reason},
    h('h3', {}, linked ? h('a', {href: pageOf(p)}, name) : name, p.namespace && h('span.faint', {}, ` in ${p.namespace}`)),
    h('p', {}, sentence(p.cause)),
    !(brief && linked) && p.details && h('pre', {tabindex: 0}, p.details.join('\n')),
    p.remedy && h('p.remedy', {}, h('strong', {}, 'Remedy: '), p.remedy),
    h('div.commands', {}, (p.commands ?? []).slice(0, brief ? 1 : undefined).map(text => command(text, view))));
}

// table has each cell carry its heading, which a narrow screen shows beside it. A row is a key and its cells.
export function table(name, headings, rows) {
  return h(`table.card.${name}`, {},
    h('thead', {}, h('tr', {}, headings.map(heading => h('th', {scope: 'col'}, heading)))),
    h('tbody', {}, rows.map(([key, ...cells]) =>
      h('tr', {'data-key': key}, cells.map((cell, i) => h('td', {'data-heading': headings[i]}, cell))))));
}

export const omitted = (notes = []) => notes.length > 0 && h('p.omitted', {}, `Left out: ${notes.join('; ')}.`);

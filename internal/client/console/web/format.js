// number never makes a zero of what is more.
export function number(value) {
  if (value > 0 && value < 0.01) return '<0.01';
  return value.toLocaleString('en', {maximumFractionDigits: value >= 10 ? 0 : value >= 1 ? 1 : 2});
}

export function bytes(value) {
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 4);
  return `${number(value / 1024 ** power)} ${['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}`;
}

export const seconds = value => value < 1 ? `${number(value * 1000)} ms` : `${number(value)} s`;
export const percent = share => `${number(share * 100)}%`;
export const cores = value => `${value.toLocaleString('en', {maximumSignificantDigits: 2})} ${value === 1 ? 'core' : 'cores'}`;
export const count = (n, noun) => `${n} ${noun}${n === 1 ? '' : 's'}`;

// when says how far a date is from now.
export function when(date) {
  const ahead = (new Date(date) - Date.now()) / 1000;
  const [length, unit] = [[86400, 'day'], [3600, 'hour'], [60, 'minute']].find(([length]) => Math.abs(ahead) >= 2 * length) ?? [1, 'second'];
  if (Math.abs(ahead) < 5) return 'just now';
  return new Intl.RelativeTimeFormat('en').format(Math.round(ahead / length), unit);
}

// clock gives a time in Unix seconds as finely as steps of some length call for.
export function clock(at, step) {
  const parts = {hour: '2-digit', minute: '2-digit', hourCycle: 'h23'};
  if (step < 60) parts.second = '2-digit';
  if (step > 60) parts.weekday = 'short';
  return new Date(at * 1000).toLocaleString('en', parts);
}

export const objectName = ({kind, name}) => `${kind.toLowerCase()}/${name}`;
export const pageOf = ({namespace, kind, name}) => '#/' + [namespace, kind, name].map(encodeURIComponent).join('/');

// What the text in a search box matches.

const TERM = /(?:"[^"]*"?|[^\s"])+/g;
const PAIR = /^([^"=]+|"[^"]+")=(.*)$/s;

const unquoted = (text) => text.replaceAll('"', "");

/** A test of a row's `texts` and any `pairs`, which every term must pass. Where rows have pairs, KEY=VALUE must be one
 * of them exactly, as in the API's filters. Any other term may be a part of any text, key or value, in any case.
 * Quotes keep spaces. */
export function matcher(query) {
  const tests = (query.match(TERM) ?? []).map((term) => {
    const [key, value] = term.match(PAIR)?.slice(1).map(unquoted) ?? [];
    const word = unquoted(term).toLowerCase();
    const hasWord = (text) => text != null && String(text).toLowerCase().includes(word);
    return (texts, pairs) => {
      if (!pairs) return texts.some(hasWord);
      if (key) return Object.hasOwn(pairs, key) && String(pairs[key]) === value;
      return texts.some(hasWord) || Object.entries(pairs).flat().some(hasWord);
    };
  });
  return (texts, pairs) => tests.every((test) => test(texts, pairs));
}

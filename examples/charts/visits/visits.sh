#!/bin/sh
# visits.sh serve | migrate | sql STATEMENT. With no argument it is the page, as a CGI program.
set -eu
for bin in /usr/lib/postgresql/*/bin; do PATH=$bin:$PATH; done

sql() { psql --no-psqlrc --quiet --no-align --tuples-only --command "$1"; }

serve() {
  site=$(mktemp -d)
  trap 'rm -rf "$site"' EXIT
  mkdir "$site/cgi-bin"
  cat "$0" >"$site/cgi-bin/index.cgi"
  chmod +x "$site/cgi-bin/index.cgi"
  busybox httpd -f -p "$LISTEN" -h "$site" &
  trap 'kill $! 2>/dev/null; exit 0' TERM INT
  wait $!
}

count() {
  printf 'AUTH %s\r\nINCR %svisits\r\nQUIT\r\n' "$CACHE_PASSWORD" "$CACHE_PREFIX" |
    busybox nc -w 5 "$CACHE_HOST" "$CACHE_PORT" | tr -d '\r' | sed -n 's/^://p' | grep .
}

page() {
  if counted=$(count) && stored=$(sql 'INSERT INTO visits DEFAULT VALUES; SELECT count(*) FROM visits'); then
    printf 'Content-Type: text/plain\r\n\r\nstored %s, counted %s\n' "$stored" "$counted"
  else
    printf 'Status: 503 Unavailable\r\n\r\nthe database or the cache does not answer\n'
  fi
}

case ${1:-page} in
serve) serve ;;
page) page ;;
migrate) sql 'CREATE TABLE IF NOT EXISTS visits (at timestamptz NOT NULL DEFAULT now())' ;;
sql) sql "$2" ;;
*) echo "there is no command $1" >&2 && exit 2 ;;
esac

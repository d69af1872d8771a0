#!/bin/sh
# postgres.sh serve | check | create-database NAME | backup NAME | restore NAME
set -eu
for bin in /usr/lib/postgresql/*/bin; do PATH=$bin:$PATH; done
cd /

sql() { psql --no-psqlrc --quiet --no-align --tuples-only --set ON_ERROR_STOP=1 "$@"; }

serve() {
  # PostgreSQL refuses to run as root, so "$@" becomes the words that change the user.
  set --
  if [ "$(id -u)" = 0 ]; then
    set -- /usr/bin/setpriv --reuid 65534 --regid 65534 --clear-groups
    if "$@" test -e "$FOLDER"; then
      chown 65534:65534 "$FOLDER"
    else
      # The volume lies in root's private state folder: stay its owner, without root's other powers.
      set -- unshare --map-user=65534 --map-group=65534
    fi
  fi
  if [ ! -d "$FOLDER/cluster" ]; then
    # Made under another name, so that a half-made cluster is never served.
    rm -rf "$FOLDER/new"
    (umask 077 && echo "$PGPASSWORD" | "$@" tee "$FOLDER/password" >/dev/null)
    "$@" initdb --username "$PGUSER" --pwfile "$FOLDER/password" --auth scram-sha-256 --locale C --encoding UTF8 \
      --no-instructions "$FOLDER/new"
    echo 'host all all all scram-sha-256' >>"$FOLDER/new/pg_hba.conf"
    rm "$FOLDER/password"
    mv "$FOLDER/new" "$FOLDER/cluster"
  else
    # The secret may have been rotated, and nobody knows the old one.
    printf "ALTER ROLE CURRENT_USER PASSWORD '%s'\n" "$(printf '%s\n' "$PGPASSWORD" | sed "s/'/''/g")" |
      "$@" postgres --single -D "$FOLDER/cluster" -c exit_on_error=on -c log_min_error_statement=panic postgres >/dev/null
  fi
  exec "$@" postgres -D "$FOLDER/cluster" -h "$LISTEN" -k '' -c jit=off
}

create_database() {
  # On Kubernetes a Service can lag a moment behind its ready pod.
  until pg_isready --quiet; do sleep 0.2; done
  # The password stays out of the command line. It is a hash in hex, so it needs no quoting.
  { printf '\\set password %s\n' "$ROLE_PASSWORD" && cat; } <<'SQL' | sql --set "name=$1"
SELECT format('CREATE ROLE %I LOGIN', :'name') WHERE NOT EXISTS (SELECT FROM pg_roles WHERE rolname = :'name') \gexec
ALTER ROLE :"name" PASSWORD :'password';
SELECT format('CREATE DATABASE %1$I OWNER %1$I', :'name')
  WHERE NOT EXISTS (SELECT FROM pg_database WHERE datname = :'name') \gexec
REVOKE CONNECT ON DATABASE :"name" FROM PUBLIC;
SQL
}

choose_backup() {
  case $1 in
  '' | .* | *[!A-Za-z0-9_.-]*) echo "a backup's name has only letters, digits, '_', '-' and '.'" >&2 && exit 2 ;;
  esac
  backup=$FOLDER/backups/$1
}

backup() {
  umask 077
  draft=$FOLDER/backups/.draft
  rm -rf "$draft" && mkdir -p "$draft"
  databases=$(sql --command "SELECT datname FROM pg_database WHERE NOT datistemplate AND datname <> 'postgres'")
  for database in $databases; do
    PGDATABASE=$database pg_dump --format custom --file "$draft/$database.dump"
    echo "saved $database"
  done
  rm -rf "$backup" && mv "$draft" "$backup"
}

restore() {
  [ -d "$backup" ] || { echo "there is no backup ${backup##*/}" >&2 && exit 1; }
  for dump in "$backup"/*.dump; do
    [ -f "$dump" ] || continue
    database=$(basename "$dump" .dump)
    pg_restore --clean --if-exists --single-transaction --dbname "$database" "$dump"
    echo "restored $database"
  done
}

case $1 in
serve) serve ;;
check) exec pg_isready ;;
create-database) create_database "$2" ;;
backup) choose_backup "$2" && backup ;;
restore) choose_backup "$2" && restore ;;
*) echo "there is no command $1" >&2 && exit 2 ;;
esac

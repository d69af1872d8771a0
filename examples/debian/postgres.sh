#!/bin/sh
# postgres.sh FOLDER ADDRESS: creates a cluster in FOLDER if there is none, and serves it at ADDRESS and PGPORT.
set -eu
folder=$1 address=$2
for bin in /usr/lib/postgresql/*/bin; do PATH=$bin:$PATH; done
cd /

# PostgreSQL refuses to run as root, so "$@" becomes the words that change the user.
set --
if [ "$(id -u)" = 0 ]; then
  set -- /usr/bin/setpriv --reuid 65534 --regid 65534 --clear-groups
  if "$@" test -e "$folder"; then
    chown 65534:65534 "$folder"
  else
    # The volume lies in root's private state folder: stay its owner, without root's other powers.
    set -- unshare --map-user=65534 --map-group=65534
  fi
fi

if [ ! -d "$folder/cluster" ]; then
  # Made under another name, so that a half-made cluster is never served.
  rm -rf "$folder/new"
  (umask 077 && echo "$PGPASSWORD" | "$@" tee "$folder/password" >/dev/null)
  "$@" initdb --username "$PGUSER" --pwfile "$folder/password" --auth scram-sha-256 --locale C --encoding UTF8 \
    --no-instructions "$folder/new"
  echo 'host all all all scram-sha-256' >>"$folder/new/pg_hba.conf"
  rm "$folder/password"
  mv "$folder/new" "$folder/cluster"
fi
exec "$@" postgres -D "$folder/cluster" -h "$address" -k '' -c jit=off

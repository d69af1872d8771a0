#!/bin/sh
# etcd.sh serve | members | join | leave. A member's name is its host. The first replica founds the cluster.
set -eu

# call HOST METHOD JSON
call() { wget -q -O - --post-data "$3" "http://$1:2379/v3/cluster/member/$2"; }

# members HOST: a line for each, of its id, its host, and `started` or `added`.
members() {
  list=$(call "$1" list '{}') || return
  echo "$list" | tr '{' '\n' | sed -n \
    -e 's|^"ID":"\([0-9]*\)","name":.*"peerURLs":\["http://\([^:]*\):.*|\1 \2 started|p' \
    -e 's|^"ID":"\([0-9]*\)","peerURLs":\["http://\([^:]*\):.*|\1 \2 added|p'
}

# field LIST HOST NUMBER
field() { echo "$1" | awk -v host="$2" -v number="$3" '$2 == host { print $number }'; }

# join VIA HOST. etcd refuses a change until its members have been connected for some seconds.
join() {
  until known=$(members "$1") && [ -n "$(field "$known" "$2" 1)" ]; do
    call "$1" add "{\"peerURLs\":[\"http://$2:2380\"]}" >/dev/null || sleep 1
  done
}

leave() {
  until known=$(members "$1") && id=$(field "$known" "$2" 1) && [ -z "$id" ]; do
    { [ -n "${id:-}" ] && call "$1" remove "{\"ID\":\"$id\"}" >/dev/null; } || sleep 1
  done
}

serve() {
  cluster=$SELF=http://$SELF:2380 state=new
  if [ "$SELF" != "$FIRST" ]; then
    state=existing
    # A member that has left can only come back as a new one.
    if known=$(members "$FIRST") && [ -n "$known" ] && [ "$(field "$known" "$SELF" 3)" != started ]; then
      rm -rf "$FOLDER/data"
    fi
    tries=0
    while [ ! -d "$FOLDER/data/member" ]; do
      if known=$(members "$FIRST") && [ -n "$(field "$known" "$SELF" 1)" ]; then
        cluster=$(echo "$known" | awk '{ printf "%s%s=http://%s:2380", (NR > 1 ? "," : ""), $2, $2 }')
        break
      fi
      # No action runs for the replicas of a first start, so they ask for themselves.
      if [ $((tries += 1)) -gt 60 ]; then join "$FIRST" "$SELF"; else sleep 0.25; fi
    done
  fi
  exec etcd --name "$SELF" --data-dir "$FOLDER/data" --initial-cluster "$cluster" --initial-cluster-state "$state" \
    --listen-client-urls "http://$LISTEN:2379" --advertise-client-urls "http://$SELF:2379" \
    --listen-peer-urls "http://$LISTEN:2380" --initial-advertise-peer-urls "http://$SELF:2380"
}

case $1 in
serve)
  # As PID 1, a shell that waits would ignore the signal.
  trap 'exit 0' TERM
  serve
  ;;
members) members 127.0.0.1 ;;
join) join 127.0.0.1 "${OCTO_REPLICA_HOST:?it runs by itself when a replica joins}" ;;
leave) leave 127.0.0.1 "${OCTO_REPLICA_HOST:?it runs by itself when a replica leaves}" ;;
*) echo "there is no command $1" >&2 && exit 2 ;;
esac

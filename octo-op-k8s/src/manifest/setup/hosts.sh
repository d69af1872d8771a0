#!/bin/sh
look_up() { # look_up NAME: prints its address. Images differ in what they have for that.
  { getent hosts "$1" || nslookup "$1" || :; } 2>/dev/null | while read -r first second _; do
    case $first in
      Name:) is_answer=true ;;
      Address:) if [ -n "${is_answer:-}" ]; then echo "$second" && break; fi ;;
      [0-9]*.*.*.* | *:*:*) echo "$first" && break ;;
    esac
  done
}

# Each PLACE is `self`, an address after `@`, or the name of a Service that may not be there yet.
write_hosts() { # write_hosts FILE [PLACE NAMES]...
  file=$1 && shift
  {
    while [ $# -gt 0 ]; do
      case $1 in self) address=${OCTO_POD_IP:?} ;; @*) address=${1#@} ;; *) address=$(look_up "$1") ;; esac
      waited=0
      while [ -z "$address" ]; do
        [ $((waited += 1)) -le 60 ] || { echo "the Service $1 can't be found, or this image can't look it up" >&2 && exit 1; }
        sleep 1
        address=$(look_up "$1")
      done
      echo "$address $2"
      shift 2
    done
    while IFS= read -r line; do echo "$line"; done </etc/hosts
  } >"$file"
  chmod 644 "$file"
}

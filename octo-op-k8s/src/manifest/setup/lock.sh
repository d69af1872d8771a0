#!/bin/sh
# Pods that share a volume take turns. A holder counts in its lock, and one that has stopped counting was killed.
lock() { # lock FOLDER
  lock=$1/.octocompose-lock last='' still=0
  until mkdir "$lock" 2>/dev/null; do
    # A volume that can't be written to is an error, and no reason to wait.
    [ -d "$lock" ] || { mkdir "$lock" && break; } || [ -d "$lock" ]
    count=$(cat "$lock/count" 2>/dev/null || :)
    if [ "$count" = "$last" ]; then still=$((still + 1)); else last=$count still=0; fi
    if [ $still -ge 20 ]; then rm -rf "$lock" && still=0; else sleep 1; fi
  done
  (count=0 && while sleep 1 && echo $((count += 1)) >"$lock/count"; do :; done) >/dev/null 2>&1 &
  counter=$!
}

unlock() { kill "$counter" && rm -rf "$lock"; }

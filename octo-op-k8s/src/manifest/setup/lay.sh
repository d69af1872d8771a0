#!/bin/sh
# Beside the data, a claim holds `laid`, the files as they were laid last, `version`, and `displaced`.
is_same() {
  if [ -L "$1" ] || [ -L "$2" ]; then
    [ -L "$1" ] && [ -L "$2" ] && [ "$(readlink "$1")" = "$(readlink "$2")" ]
  else
    [ -f "$1" ] && [ -f "$2" ] && [ "$(md5sum <"$1")" = "$(md5sum <"$2")" ]
  fi
}

each_file() { # each_file ROOT FOLDER/ FUNCTION
  for entry in "$1/$2"* "$1/$2".[!.]* "$1/$2"..?*; do
    if [ -d "$entry" ] && [ ! -L "$entry" ]; then
      each_file "$1" "$2${entry##*/}/" "$3"
    elif exists "$entry"; then
      "$3" "$2${entry##*/}"
    fi
  done
}

# Takes a file out of the data. One that a service has written is kept.
vacate() {
  exists "$data/$1" || return 0
  if is_same "$data/$1" "$laid/$1" || is_same "$data/$1" "$new/$1"; then
    rm "$data/$1"
  else
    kept=$aside/$1
    mkdir -p "${kept%/*}"
    mv "$data/$1" "$kept"
    echo "$1 had been changed; that is kept in ${kept#"$top/"} of its claim"
  fi
}

retire() {
  if [ ! -f "$new/$1" ] && [ ! -L "$new/$1" ]; then
    vacate "$1"
    case $1 in */*) (cd "$data" && rmdir -p "./${1%/*}") 2>/dev/null || : ;; esac
  fi
}

place() {
  if $was_whole && is_same "$laid/$1" "$new/$1" && [ "$(stat -c %a "$laid/$1")" = "$(stat -c %a "$new/$1")" ]; then
    return
  fi
  vacate "$1"
  folder=$data
  rest=$1
  while [ "${rest#*/}" != "$rest" ]; do
    folder=$folder/${rest%%/*}
    rest=${rest#*/}
    if [ ! -d "$folder" ]; then
      vacate "${folder#"$data/"}"
      mkdir "$folder"
      chown "$owner" "$folder" 2>/dev/null || :
    fi
  done
  copy "$new/$1" "$data/$1"
}

lay() { # lay FILES CLAIM DATA VERSION
  new=$1 top=$2 data=$3 laid=$2/laid aside=$2/displaced/$(date -u +%Y%m%dT%H%M%S) owner=$(stat -c %u "$1")
  mkdir -p "$data"
  [ "$(cat "$top/version" 2>/dev/null)" != "$4" ] || return 0
  lock "$top"
  if [ "$(cat "$top/version" 2>/dev/null)" != "$4" ]; then
    if rm "$top/version" 2>/dev/null; then was_whole=true; else was_whole=false; fi
    each_file "$laid" '' retire
    each_file "$new" '' place
    unpack "$new/." "$laid"
    echo "$4" >"$top/version"
  fi
  unlock
}

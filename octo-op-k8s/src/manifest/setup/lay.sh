#!/bin/sh
# Beside the data, a claim holds `laid`, the files as they were laid last, and `last`, their version. `version` is
# the same, but missing while files are laid; `laying` has those.
# `displaced/V` has what services had written when V gave way.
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
  elif ! rmdir "$data/$1" 2>/dev/null; then
    kept=$aside/$1
    if exists "$kept"; then kept=$spare/$1; fi
    mkdir -p "${kept%/*}"
    mv "$data/$1" "$kept"
    echo "$1 had been changed; that is kept in ${kept#"$top/"} of its claim" | tee -a /dev/termination-log 2>/dev/null || :
  fi
}

# A database or log that is there is the service's, whatever git has.
is_services() {
  for ending in $endings; do
    case $1 in *"$ending") exists "$data/$1" && return ;; esac
  done
  return 1
}

# For what a pod that was killed had laid.
take_back() {
  if ! is_services "$1" && is_same "$data/$1" "$laying/$1" && ! is_same "$data/$1" "$new/$1"; then rm "$data/$1"; fi
}

retire() {
  if [ ! -f "$new/$1" ] && [ ! -L "$new/$1" ] && ! is_services "$1"; then
    vacate "$1"
    case $1 in */*) (cd "$data" && rmdir -p "./${1%/*}") 2>/dev/null || : ;; esac
  fi
}

make_way() {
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
}

place() {
  if is_services "$1"; then return; fi
  if $was_whole && is_same "$laid/$1" "$new/$1" && [ "$(stat -c %a "$laid/$1")" = "$(stat -c %a "$new/$1")" ]; then
    return
  fi
  make_way "$1"
  # Half a file would pass for one that a service has written.
  rm -f "$top/next"
  copy "$new/$1" "$top/next"
  mv "$top/next" "$data/$1"
}

restore() {
  make_way "$1"
  mv "$back/$1" "$data/$1"
}

lay() { # lay FILES CLAIM DATA VERSION ENDINGS
  new=$1 top=$2 data=$3 laid=$2/laid laying=$2/laying back=$2/displaced/$4 endings=$5 owner=$(stat -c %u "$1")
  mkdir -p "$data"
  [ "$(cat "$top/version" 2>/dev/null)" != "$4" ] || return 0
  lock "$top"
  if [ "$(cat "$top/version" 2>/dev/null)" != "$4" ]; then
    spare=$top/displaced/$(date -u +%Y%m%dT%H%M%S)
    last=$(cat "$top/last" 2>/dev/null) || last=$4
    if [ "$last" = "$4" ]; then aside=$spare; else aside=$top/displaced/$last; fi
    if rm "$top/version" 2>/dev/null; then was_whole=true; else was_whole=false; fi
    each_file "$laying" '' take_back
    unpack "$new/." "$laying"
    each_file "$laid" '' retire
    each_file "$new" '' place
    rm -rf "$laid"
    mv "$laying" "$laid"
    each_file "$back" '' restore
    echo "$4" >"$top/last"
    echo "$4" >"$top/version"
  fi
  unlock
}

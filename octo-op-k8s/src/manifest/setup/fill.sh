#!/bin/sh
is_empty() { # is_empty FOLDER
  for entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do
    case ${entry##*/} in lost+found | .octocompose-lock) ;; *) if exists "$entry"; then return 1; fi ;; esac
  done
}

# The mark stays while it is being filled, so that a pod which was killed at that leaves no half of it for good.
is_unfilled() { [ -e "$1/.octocompose-filling" ] || is_empty "$1"; }

fill() { # fill SOURCE VOLUME TARGET: as Docker fills an empty volume. Without SOURCE it stays empty.
  if [ -d "$2/octocompose-data" ]; then
    echo "the data for $3 is in the folder octocompose-data of its claim; deploy it with octoctl or the controller"
    exit 1
  fi
  mkdir -p "$2"
  is_unfilled "$2" || return 0
  rmdir "$2/lost+found" 2>/dev/null || :
  if [ ! -d "$1" ] || { is_empty "$1" && [ "$(stat -Lc %u "$1")" = 0 ]; }; then
    chmod a+rx "$2" 2>/dev/null || :
    # This pod may write now, so one that was killed while it filled must not begin again.
    if [ -e "$2/.octocompose-filling" ]; then lock "$2" && rm -f "$2/.octocompose-filling" && unlock; fi
    return
  fi
  lock "$2"
  if is_unfilled "$2"; then
    : >"$2/.octocompose-filling"
    copy "$1/." "$2"
    { chown "$(stat -Lc %u:%g "$1")" "$2" && chmod "$(stat -Lc %a "$1")" "$2"; } 2>/dev/null || :
    rm "$2/.octocompose-filling"
  fi
  unlock
}

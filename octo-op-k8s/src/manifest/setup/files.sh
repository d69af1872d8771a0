#!/bin/sh
# The container runtime sets HOSTNAME.
# shellcheck disable=SC3028

exists() { [ -e "$1" ] || [ -L "$1" ]; }

# Only root can keep owners, and not on every kind of volume.
copy() { cp -a "$1" "$2" 2>/dev/null || cp -RPf "$1" "$2"; }

give() { # give USER PATH top|all
  if [ "$3" = all ]; then
    chown -Rh "$1" "$2"
  elif [ "$(stat -c %u "$2")" = 0 ]; then
    chown "$1" "$2" || :
  fi
}

set_folder() { chown "$3" "$1" && chmod "$2" "$1"; } # set_folder PATH MODE OWNER

unpack() { rm -rf "$2" && copy "$1" "$2"; } # unpack SOURCE COPY

make_room() { # make_room PATH file|folder: for a mount
  if exists "$1"; then return; fi
  if [ "$2" = file ]; then mkdir -p "${1%/*}" && : >"$1"; else mkdir -p "$1"; fi
}

make_link() { mkdir -p "${2%/*}" && rm -f "$2" && ln -s -- "$1" "$2"; } # make_link TARGET PATH

seed() { # seed SOURCE FILE: only the first time, and whole
  if exists "$2"; then return; fi
  mkdir -p "${2%/*}"
  copy "$1" "$2.$HOSTNAME"
  ln "$2.$HOSTNAME" "$2" 2>/dev/null || exists "$2" || mv "$2.$HOSTNAME" "$2"
  rm -f "$2.$HOSTNAME"
}

# Sourced by the scripts that need servers. `need postgres redis` installs those that are missing,
# on Debian and with Homebrew; elsewhere it says what to install.

has() {
  case $1 in
    postgres) command -v initdb || compgen -G '/usr/lib/postgresql/*/bin/initdb' ||
      compgen -G '/opt/homebrew/opt/postgresql*/bin/initdb' || compgen -G '/usr/local/opt/postgresql*/bin/initdb' ;;
    redis) command -v redis-server ;;
    git | chromium) command -v "$1" ;;
    nginx) command -v nginx || [[ -x /usr/sbin/nginx ]] ;;
    faketime) [[ $OSTYPE != linux* ]] || compgen -G '/usr/lib*/faketime' || compgen -G '/usr/lib/*/faketime' ;;
    python) python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 10))' ;;
    node) command -v node && command -v npm ;;
  esac >/dev/null 2>&1
}

need() {
  local what missing=() debian=() brew=()
  for what in "$@"; do
    has "$what" && continue
    missing+=("$what")
    case $what in
      postgres) debian+=(postgresql) brew+=(postgresql@17) ;;
      redis) debian+=(redis-server) brew+=(redis) ;;
      git | chromium) debian+=("$what") brew+=("$what") ;;
      faketime) debian+=(libfaketime) ;;
      nginx) debian+=(nginx-light) brew+=(nginx) ;;
      python) debian+=(python3-venv) brew+=(python) ;;
      node) debian+=(nodejs npm) brew+=(node) ;;
    esac
  done
  ((${#missing[@]})) || return 0

  echo "Installing: ${missing[*]}" >&2
  if command -v apt-get >/dev/null; then
    local as_root=(env)
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${debian[@]}" >&2
  elif command -v brew >/dev/null; then
    brew install "${brew[@]}" >&2
  else
    echo "Install these and put them on PATH, then try again: ${missing[*]}" >&2
    echo "(Postgres 14 or later with initdb, Redis 7 or later, Python 3.10 or later with venv, Node.js 20 or later with npm)" >&2
    return 1
  fi
}

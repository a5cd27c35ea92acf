# Claude Code in one repository. Reading, editing, building, testing and committing pass. Whatever else it tries is put
# to you as its own permission question (`by: self`), or refused. Its own permission settings apply on top.
#
# These rules read a call's text, and are no sandbox. They cannot stop:
# - a symbolic link that leads out of the repository;
# - what a build or a test does. An edited Makefile, build script or test runs with all of your rights;
# - a recursive search that passes through secrets kept in the repository, as `grep -r . .` does. The hooks' token is
#   one, in .claude/settings.local.json. It is safest to keep Pawlgate's data folder, which holds the admin token,
#   somewhere else;
# - a command that you approve.

# mode: observe   # record what would be asked or refused, and stop nothing

tools:
  # An edit must quote its file exactly, so files and output are `trusted`: never wrapped, cut or withheld.
  # `mark` lets code that holds a prompt be written.
  Read: {effect: read, returns: trusted, content: &verbatim {on_injection: mark, max_result_tokens: 10000000}}
  Grep: &read {effect: read, returns: trusted, content: *verbatim}
  Glob: *read
  LSP: *read
  Edit: &edit {effect: write, returns: trusted, content: *verbatim}
  Write: *edit
  NotebookEdit: *edit
  Bash:
    effect: write
    # One command that only looks, with nothing chained, redirected or substituted.
    read_when: |
      args.command.matches(r'^(ls|cat|head|tail|wc|grep|rg|git (status|diff|log|show))( [^;&|<>()$`\n]*)?$')
      && !args.command.contains("--output")
    returns: trusted
    content: *verbatim
  WebFetch: &web {effect: fetch, content: {on_injection: mark}}
  WebSearch: *web
  # These touch only the session. A sub-agent's own calls come here one by one.
  Agent: &session {effect: read, returns: trusted, content: *verbatim, poll: true, timeout: 1h}
  AskUserQuestion: *session
  EnterPlanMode: *session
  ExitPlanMode: *session
  ListAgents: *session
  ReportFindings: *session
  Skill: *session
  TaskCreate: *session
  TaskGet: *session
  TaskList: *session
  TaskStop: *session
  TaskUpdate: *session
  TodoWrite: *session
  ToolSearch: *session
  # Any other tool, such as one that a later Claude Code brings, is asked about.
  "*": {effect: write, approval: {by: self}, content: {on_injection: mark, boundary: false}}

rules:
  - allow: {}

  # Files. A tool's path is in `file_path`, `notebook_path`, `filePath` or `path`.

  - name: secrets-stay-unread
    deny:
      tools: [Read, Grep, Glob, LSP, Edit, Write, NotebookEdit]
      when: |
        args.filter(key, key.lowerAscii().endsWith("path") || key == "glob").map(key, args[key]).exists(path,
          [path, "/home/me/project" + "/" + path].exists(full,
            path_within(full.lowerAscii(), "/home/me/project/.pawlgate".lowerAscii()))
          || tool.effect == "read" && path.lowerAscii().matches(r'(^|/)settings\.local\.json$')   // it holds the hooks' token
          || tool.name == "Grep" && path.lowerAscii().matches(r'\.claude[/.]*$')
          || path.lowerAscii().split("/").exists(part,
            part in [".ssh", ".aws", ".gnupg", ".kube", ".netrc", ".git-credentials", ".credentials.json"]))

  - name: settings-stay-unchanged           # .git holds hooks, and settings that name programs
    deny:
      tools: [Edit, Write, NotebookEdit]
      when: |
        args.filter(key, key.endsWith("path")).map(key, args[key].lowerAscii()).exists(path,
          ["/home/me/project/policy.yaml", "/home/me/project" + "/.claude", "/home/me/project" + "/.git",
           "/home/me/project" + "/.mcp.json"].exists(kept, path_within(path, kept.lowerAscii()))
          && !path_within(path, "/home/me/project".lowerAscii() + "/.claude/worktrees")
          || path.matches(r'/\.git/|/\.claude/settings|/\.mcp\.json$'))

  - name: writes-stay-in-the-repository     # or in /tmp, or in Claude Code's own plans and memory
    deny:
      tools: [Edit, Write, NotebookEdit]
      when: |
        !args.filter(key, key.endsWith("path")).map(key, args[key]).all(path,
          ["/home/me/project", "/tmp", "/private/tmp"].exists(folder, path_within(path, folder))
          || path_within(path, "/home/me/.claude") && path.matches(r'/\.claude/(plans|projects/[\w-]+/memory)/[\w-]+\.md$'))

  - name: file-outside-the-repository
    approve:
      tools: [Read, Grep, Glob, LSP, Edit, Write, NotebookEdit]
      by: self
      when: |
        !args.filter(key, key.lowerAscii().endsWith("path") || tool.name == "Glob" && key == "pattern")
          .map(key, args[key]).all(path,
          path_within(path, "/home/me/project")
          || path_within(path, ".") && !path.startsWith("~")
          || !path.contains("..") && path.matches(r'''(?x)
               ^(/private)?/tmp/claude-\d+/                                # Claude Code's scratch files
             | /\.claude/(plans|projects/[\w-]+/(memory|[\w-]+/tool-results))/   # its notes, and long output
             | /(\.cargo/registry|\.rustup|go/pkg/mod|site-packages)/      # the sources of dependencies
             '''))

  # Commands. Only those that `unfamiliar-command` lists run unasked. The refusals are for the plain cases, and one that
  # is spelt to slip past them is asked about.

  - name: commands-leave-secrets-unread
    deny:
      tools: [Bash]
      when: |
        args.command.replace('"', "").replace("'", "").replace("@", " ").split(" ").exists(word,
          [word, "/home/me/project" + "/" + word].exists(full, path_within(full, "/home/me/project/.pawlgate"))
          || word.contains("/") && word.split("/").exists(part,
            part in [".ssh", ".aws", ".gnupg", ".kube", ".netrc", ".git-credentials", ".credentials.json"]))

  - name: commands-leave-settings-unchanged
    deny:
      tools: [Bash]
      effects: [write]
      when: |
        args.command.matches(r'>[^&]|\b(cp|mv|rm|ln|tee|touch|chmod|sed -i)\b')   // it writes a file
        && !args.command.contains("git commit") && !args.command.contains("/dev/null")
        && args.command.replace('"', "").replace("'", "").replace(">", " ").split(" ").exists(word,
          [word, "/home/me/project" + "/" + word].exists(full,
            ["/home/me/project/policy.yaml", "/home/me/project" + "/.claude", "/home/me/project" + "/.git/hooks"]
              .exists(kept, path_within(full, kept))
            && !path_within(full, "/home/me/project" + "/.claude/worktrees")))

  - name: pawlgate-is-run-by-people         # or the agent could approve its own calls
    deny:
      tools: [Bash]
      when: |
        args.command.matches(r'(^|[;&|(])\s*(\S*/)?pawlgate\s') && !args.command.startsWith("git commit")

  - name: unfamiliar-command                # add your own commands here
    approve:
      tools: [Bash]
      by: self
      when: |
        has(args.dangerouslyDisableSandbox) && args.dangerouslyDisableSandbox == true
        || !args.command.trim().matches(r'''(?x) ^(
          ((CI|NODE_ENV|RUST_BACKTRACE|RUST_LOG)=\w+\ )* (timeout\ \d+\ )?
          (
            # With any arguments:
            ( ls|cat|head|tail|wc|grep|rg|find|tree|diff|sort|uniq|cut|tr|nl|jq|file|stat|du|pwd|which|echo|sleep|true
            | git\ (status|diff|log|show|blame|ls-files|rev-parse|add|commit|switch\ -c|checkout\ -b)
            | cargo\ (build|check|test|nextest|bench|run|clippy|fmt|doc|tree)
            | (npm|pnpm|yarn)\ (test|run|build|lint) | npx\ (tsc|eslint|prettier|jest|vitest)
            | (uv\ run\ |python3?\ -m\ )?(pytest|unittest|ruff|mypy)
            | go\ (build|test|vet|fmt) | gofmt
            )
            (\ +( ([\w./:=,@%+^~-] | '[^']*' | "([^"$`\\]|\\.)*\$?")+     # a word in which the shell expands nothing
                | /?([\w*-][\w.*=-]*/?)+                                  # a glob that matches no hidden file
                | "\$\(cat\ <<'EOF'\n ((E?O?|[^E\n].*|E[^O\n].*|EO[^F\n].*)\n)* EOF\n\ *\)"   # a commit message
            ))*
            # With only these:
          | make (\ -j\d*|\ \w[\w./-]*)*
          | (npm|pnpm|yarn)\ (ci|install) | go\ mod\ tidy | git\ branch(\ -a|\ -vv?|\ --show-current)?
          | (cd|mkdir(\ -p)?|touch|cp|(git\ )?mv|(git\ )?rm(\ -f)?|sed\ -n\ '?[\d,]+p'?)
            (\ ([\w./][\w./-]*|"[\w./][\w./\ -]*"))+
          )
          (\ +(2>&1|2?>\ ?/dev/null))*                                    # no other redirection
          \ *((&&|\|\||[|;\n])\s*|$)                                      # and then the next command
        )+$''')

  - name: command-reaches-further           # a familiar command, with an argument that takes it elsewhere
    approve:
      tools: [Bash]
      by: self
      when: |
        !args.command.matches(r'''(?x) ^(                                 # a message or a pattern is no path
            (git\ add\ (-A|\.)\ &&\ )? git\ commit\ -a?m\ ("[^"$`\\]*"|'[^']*')
          | (grep|rg)(\ -[rRnilw]+)*\ ("/[^"$`\\]*"|'/[^']*')(\ (\.|\w[\w/-]*))+
          )$''')
        && args.command.replace('"', "").replace("'", "").replace("/dev/null", " ")
          .replace("/home/me/project", " <repository>").matches(r'''(?x)
            (\s|=|\s-\w+)[/~] | <repository>[^/\s;&|]                     # an absolute path outside the repository
          | (\s|=|/|\s-\w+)\.\.([/\s;&|]|$)                               # ..
          | \s--?(exec|execdir|ok|okdir|delete|toolexec|vettool|ldflags|pre|hostname-bin|compr\S*
                 |config|index|regi\S*|script-s\S*|node-o\S*)([\s=]|$)   # an option that runs or fetches something
          | \bjq\b.*(\$ENV|[^\w.]env)\b                                   # the environment, which holds tokens
          | \s-(fprint\w*|fls|-output)([\s=]|$)                           # a reading command that writes a file
          | \b(sort|tree)\b[^;&|\n]*\s-(-c?|\w*)o | \buniq\b[^;&|\n]*\*
          ''')

  - name: command-names-the-data-folder
    approve:
      tools: [Bash]
      by: self
      when: |
        ["/home/me/project/.pawlgate"].exists(path,
          args.command.replace('"', "").replace("'", "").lowerAscii()
            .contains(path.substring(path.lastIndexOf("/") + 1).lowerAscii()))

  - name: command-may-read-the-token
    approve:
      tools: [Bash]
      effects: [read]
      by: self
      when: |
        !args.command.startsWith("ls ")
        && args.command.replace('"', "").replace("'", "").lowerAscii().matches(r'\bsettings\.local|\.claude[/.]*(\s|$)')

  - name: command-names-settings
    approve:
      tools: [Bash]
      effects: [write]
      by: self
      when: |
        [args.command.replace('"', "").replace("'", "").replace("/.claude/worktrees/", "/").lowerAscii()].exists(text,
          text.matches(r'[\s/=]\.(claude|git|mcp\.json)([/\s;&|]|$)')
          || ["/home/me/project/policy.yaml"].exists(path,
            text.contains(path.substring(path.lastIndexOf("/") + 1).lowerAscii())))

  # The network. An address can carry data to whoever runs its host.

  - name: unknown-host                      # add the hosts that you trust here
    approve:
      tools: [WebFetch]
      by: self
      when: |
        !["docs.rs", "doc.rust-lang.org", "crates.io", "docs.python.org", "pypi.org", "nodejs.org", "www.npmjs.com",
          "www.typescriptlang.org", "developer.mozilla.org", "go.dev", "stackoverflow.com", "en.wikipedia.org",
          "code.claude.com"].exists(host, (args.url + "/").startsWith("https://" + host + "/"))

  - name: remote-sub-agent                  # its calls would not come here
    approve: {tools: [Agent], when: 'has(args.isolation) && args.isolation == "remote"', by: self}

  - name: mcp-call-after-untrusted-text     # such as a web page; it stands in for `provenance`
    approve: {effects: [fetch, write, irreversible], when: 'tool.upstream != "" && risk.tainted', by: self}

# A doubt of provenance would wait in the console, where nobody is looking. The rules above ask you instead.
provenance: "off"

conversation:                               # a test that fails many times in a row is ordinary work
  loops: {repeats: 25, cycles: 25, failures: 100}

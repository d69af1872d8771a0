# The settings of `caddy-sites`.
configs:
  caddy_sites:
    content: |
      {{- /* Tells `caddy` where a host's requests go, and whether it may have a certificate. */ -}}
      {{- $sites := .consumers.sites -}}
      {{- range $index, $site := $sites}}
        {{- /* Caddy would expand `*` and `{…}` even in quoted text. As JSON, a list or a number fails this too. */}}
        {{- $host := toJson .data.host}}
        {{- $isName := regexMatch `(?i)^"([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.)+[a-z]([a-z0-9-]{0,61}[a-z0-9])?"$` $host}}
        {{- if or (not $isName) (gt (len .data.host) 253)}}
          {{- $hint := "write one full name such as shop.example.com, in ASCII, with no scheme, port, path or `*`"}}
          {{- fail (printf "the `host` of `%s` is not a host name: %s" .name $host) $hint .data}}
        {{- end}}
        {{- range slice $sites 0 $index}}
          {{- if eq (lower .data.host) (lower $site.data.host)}}
            {{- $message := printf "`%s` and `%s` both ask for the host %s" .name $site.name $host}}
            {{- fail $message "a host leads to one service: give each its own" $site.data}}
          {{- end}}
        {{- end}}
      {{- end -}}
      {{- /* A cluster has no front, so a kept connection would go on asking the old pod. */ -}}
      {{- $close := eq .octoctl.operator "kubernetes" -}}
      {
        "admin": {"disabled": true, "config": {"persist": false}},
        "apps": {
          "http": {
            "servers": {
              "sites": {
                "listen": [{{quote .service.address}}],
                "protocols": ["h1"],
                "automatic_https": {"disable": true},
                "routes": [
                  {{- range $sites}}
                  {{- $host := lower .data.host | quote}}
                  {
                    "match": [
                      {"path": ["/upstream"], "host": [{{$host}}]},
                      {"path": ["/certificate"], "query": {"domain": [{{$host}}]}}
                    ],
                    "handle": [{"handler": "static_response", "close": {{$close}}, "headers": {"Upstream": [{{quote .address}}]}}]
                  },
                  {{- end}}
                  {
                    "handle": [
                      {"handler": "static_response", "close": {{$close}}, "status_code": 404, "body": "no service has this host\n"}
                    ]
                  }
                ]
              }
            }
          }
        }
      }

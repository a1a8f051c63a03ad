/* Reads the settings as the client APP with the file own.conf, makes the changes NAME VALUE... of
 * its arguments, prints the result, and starts two contexts with it. */
#include <stdio.h>

#include <ucp/api/ucp.h>

#define CHECK(call) \
    if ((status = call) != UCS_OK) return printf("status %d\n", status), 1

int main(int argc, char **argv) {
    ucs_status_t status;
    ucp_config_t *config;
    CHECK(ucp_config_read("APP", "own.conf", &config));
    for (int i = 1; i + 1 < argc; i += 2) CHECK(ucp_config_modify(config, argv[i], argv[i + 1]));
    ucp_config_print(config, stdout, NULL, UCS_CONFIG_PRINT_CONFIG);
    for (int i = 0; i < 2; i++) {
        ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
        ucp_context_h context;
        CHECK(ucp_init(&params, config, &context));
        ucp_cleanup(context);
    }
    ucp_config_release(config);
}

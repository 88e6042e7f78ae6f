import com.alibaba.fastjson.*;
import java.io.*;
import java.util.*;
import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.client.producer.selector.SelectMessageQueueByHash;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.message.*;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;

/** Takes an order as JSON on each line, and answers it on a line. Arguments: the name server and the broker. */
public class RocketMQJava {
    static final DefaultMQProducer producer = new DefaultMQProducer("official");
    static final DefaultMQPullConsumer consumer = new DefaultMQPullConsumer("official-reader");
    static final DefaultMQAdminExt admin = new DefaultMQAdminExt(60_000);

    public static void main(String[] arguments) throws Exception {
        producer.setNamesrvAddr(arguments[0]);
        consumer.setNamesrvAddr(arguments[0]);
        admin.setNamesrvAddr(arguments[0]);
        producer.setSendMsgTimeout(60_000);
        consumer.setConsumerPullTimeoutMillis(60_000);
        for (ClientConfig client : List.of(producer, consumer, admin)) client.setMqClientApiTimeout(60_000);
        producer.start();
        consumer.start();
        admin.start();
        for (ClientConfig client : List.of(producer, admin)) {
            MQClientManager.getInstance().getOrCreateMQClientInstance(client).getMQAdminImpl().setTimeoutMillis(60_000);
        }
        BufferedReader orders = new BufferedReader(new InputStreamReader(System.in));
        PrintStream answers = new PrintStream(System.out, true, "UTF-8");
        for (String line; (line = orders.readLine()) != null; ) {
            try {
                answers.println("answer " + JSON.toJSONString(carryOut(JSON.parseObject(line), arguments[1])));
            } catch (Exception failure) {
                answers.println("failure " + JSON.toJSONString(failure.toString()));
            }
        }
        System.exit(0);
    }

    static Object carryOut(JSONObject order, String broker) throws Exception {
        String topic = order.getString("topic");
        switch (order.getString("do")) {
            case "shape":
                int shards = order.getIntValue("shards");
                admin.createAndUpdateTopicConfig(broker, new TopicConfig(topic, shards, shards, 6));
                return null;
            case "count":
                return admin.fetchAllTopicList().getTopicList().contains(topic) ? queues(topic).size() : 0;
            case "send":
                send(topic, order.getJSONArray("notes"));
                return null;
            case "receive":
                return receive(topic);
            default:
                return admin.examineConsumeStats(order.getString("group"), topic).computeTotalDiff();
        }
    }

    static List<MessageQueue> queues(String topic) throws Exception {
        return new ArrayList<>(new TreeSet<>(producer.fetchPublishMessageQueues(topic)));
    }

    static void send(String topic, JSONArray notes) throws Exception {
        List<MessageQueue> queues = queues(topic);
        Map<MessageQueue, List<Message>> batches = new HashMap<>();
        for (JSONObject note : notes.toJavaList(JSONObject.class)) {
            String key = note.getString("key");
            Message message = new Message(topic, note.getString("tag"), key, note.getBytes("value"));
            note.getJSONObject("headers").forEach((name, value) -> message.putUserProperty(name, (String) value));
            MessageQueue queue = note.get("shard") != null
                ? queues.get(note.getIntValue("shard"))
                : new SelectMessageQueueByHash().select(queues, message, key == null ? "" : key);
            batches.computeIfAbsent(queue, unused -> new ArrayList<>()).add(message);
        }
        for (Map.Entry<MessageQueue, List<Message>> batch : batches.entrySet()) {
            long end = producer.send(batch.getValue(), batch.getKey()).getQueueOffset() + batch.getValue().size();
            // The broker builds its queues a moment after it has acknowledged a send.
            while (admin.maxOffset(batch.getKey()) < end) Thread.sleep(2);
        }
    }

    static List<Object> receive(String topic) throws Exception {
        List<Object> notes = new ArrayList<>();
        for (MessageQueue queue : queues(topic)) {
            PullResult pulled = consumer.pull(queue, "*", 0, 32);
            while (pulled.getPullStatus() == PullStatus.FOUND) {
                for (MessageExt message : pulled.getMsgFoundList()) {
                    Map<String, String> headers = new HashMap<>(message.getProperties());
                    headers.keySet().removeAll(MessageConst.STRING_HASH_SET);
                    notes.add(Arrays.asList(
                        message.getBody(), message.getKeys(), message.getTags(), headers, queue.getQueueId()));
                }
                pulled = consumer.pull(queue, "*", pulled.getNextBeginOffset(), 32);
            }
        }
        return notes;
    }
}
